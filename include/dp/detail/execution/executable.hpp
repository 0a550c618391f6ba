#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/execution/workspace.hpp"
#include "dp/detail/planning/sum_check.hpp"

namespace dp::detail {

/// Memory that could not be had.
struct Shortage {
  Device device;
  std::uint64_t bytes;
};

/// A plan that is bound to a workspace's streams, with its kernels' arguments encoded.
class Executable {
 public:
  /// What runs on one of the plan's streams.
  struct Sequence {
    const WorkStream* stream = nullptr;  ///< Null for the CPU.
    std::vector<int> steps;
    /// Whether the last step records an event. Unless a stream waits for it, the host saves the
    /// time and asks the stream.
    bool ends_with_event = false;
  };

  const Plan& plan() const { return plan_; }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  /// The host's own result words, and those that it has collected.
  Results& results() { return results_; }
  /// Where a step comes in its sequence.
  int position(int step) const { return positions_[step]; }

  /// For a plan that is only timed, on arbitrary bytes: its checks run, but fail nothing. It lasts
  /// until the next load().
  void ignore_checks() { ignores_checks_ = true; }
  bool ignores_checks() const { return ignores_checks_; }

  /// Tables from an earlier plan are reused if they are large enough.
  void load(Plan plan, Workspace& workspace, std::string_view call) {
    plan_ = std::move(plan);
    ignores_checks_ = false;
    const std::vector<Step>& steps = plan_.steps;
    const std::vector<PlanStream>& streams = plan_.streams;
    sequences_.assign(streams.size(), {});
    positions_.clear();
    entries_.assign(steps.size(), {});
    tables_.resize(workspace.ranks().size());
    plan_.results.resize(tables_.size() + 1);
    for (std::size_t rank = 0; rank < tables_.size(); ++rank) {
      tables_[rank].image.assign(plan_.results[rank + 1] * sizeof(std::uint64_t), {});
    }
    results_.clear();
    for (const int words : plan_.results) results_.emplace_back(words);
    forget_uploads();
    for (std::size_t i = 0; i < steps.size(); ++i) {
      std::vector<int>& own = sequences_[steps[i].stream].steps;
      positions_.push_back(static_cast<int>(own.size()));
      own.push_back(static_cast<int>(i));
      const PlanStream& stream = streams[steps[i].stream];
      if (!stream.runs_kernels()) continue;
      std::vector<std::byte>& image = tables_[stream.rank].image;
      if (const auto* move = std::get_if<MoveStep>(&steps[i].action)) {
        entries_[i] = workspace.driver().encode_moves(move->moves, image);
      } else if (const auto* project = std::get_if<ProjectStep>(&steps[i].action)) {
        entries_[i] = workspace.driver().encode_moves(project->ranges, image);
      }
    }
    for (const Step& step : steps) {
      if (streams[step.stream].kind == PlanStream::Kind::host) continue;
      for (const int earlier : step.after) {
        Sequence& other = sequences_[steps[earlier].stream];
        other.ends_with_event = other.ends_with_event || earlier == other.steps.back();
      }
    }
    for (std::size_t i = 0; i < streams.size(); ++i) {
      if (streams[i].kind == PlanStream::Kind::host) continue;
      sequences_[i].stream = &workspace.stream(streams[i], sequences_[i].steps.size(), call);
    }
  }

  /// Drops the plan, and keeps tables of up to `kept` bytes for the next.
  void unload(std::uint64_t kept) noexcept {
    plan_ = {};
    results_.clear();
    for (Table& table : tables_) {
      if (table.memory.bytes() > kept) table = {};
    }
  }

  /// Allocates whatever the plan still lacks; after the first time, as a rule nothing.
  std::optional<Shortage> reserve(Workspace& workspace, std::string_view call) {
    for (int rank = 0; rank < static_cast<int>(tables_.size()); ++rank) {
      Table& table = tables_[rank];
      if (workspace.grow_scratch(rank, plan_.scratch[rank], call) &&
          workspace.grow(table.memory, rank, round_up(table.image.size(), table_step), call)) {
        continue;
      }
      // A smaller plan needs less on every rank, and ranks may share this GPU.
      workspace.free_gpu_scratch();
      for (Table& each : tables_) each.memory = {};
      forget_uploads();
      return Shortage{workspace.device(rank), plan_.scratch[rank] + table.image.size()};
    }
    if (workspace.grow_staging(plan_.staging, call)) return std::nullopt;
    return Shortage{Device::host(),
                    std::accumulate(plan_.staging.begin(), plan_.staging.end(), std::uint64_t{0})};
  }

  /// Comes before anything else on a kernel stream, where a copy from pageable memory cannot block.
  Status upload_table(Driver& driver, int rank, Queue queue) {
    Table& table = tables_[rank];
    if (table.uploaded || table.image.empty()) return {};
    const Status status = driver.copy(queue, queue.device, table.memory.data(), Device::host(),
                                      table.image.data(), table.image.size());
    table.uploaded = status.ok();
    return status;
  }
  /// The next execution uploads the tables again, which also clears their results.
  void forget_uploads() noexcept {
    for (Table& table : tables_) table.uploaded = false;
    for (std::vector<std::uint64_t>& words : results_) std::fill(words.begin(), words.end(), 0);
  }

  /// Makes the driver call for a copy or a kernel. It orders and awaits nothing.
  Status enqueue(const Workspace& workspace, int index, Queue queue) const {
    Driver& driver = workspace.driver();
    const Step& step = plan_.steps[index];
    if (const auto* copy = std::get_if<CopyStep>(&step.action)) {
      return driver.copy(queue, workspace.device(copy->to.rank), workspace.address(copy->to),
                         workspace.device(copy->from.rank), workspace.address(copy->from),
                         step.bytes);
    }
    const int rank = plan_.streams[step.stream].rank;
    auto* table = reinterpret_cast<std::uint64_t*>(tables_[rank].memory.data());
    if (const auto* fetch = std::get_if<FetchStep>(&step.action)) {
      return driver.copy(queue, Device::host(), workspace.address(fetch->to), queue.device,
                         table + fetch->first.word, step.bytes);
    }
    if (const auto* reduce = std::get_if<ReduceStep>(&step.action)) {
      return driver.reduce(queue, launch_of(*reduce, workspace, table));
    }
    if (const auto* project = std::get_if<ProjectStep>(&step.action)) {
      return driver.project(queue, table, entries_[index], workspace.scratch(rank), project->dtype,
                            plan_.projected_bytes);
    }
    return driver.move(queue, table, entries_[index], workspace.scratch(rank));
  }

 private:
  /// One rank's result words, and then its kernels' arguments. The first execution uploads them.
  struct Table {
    std::vector<std::byte> image;
    Memory memory;
    bool uploaded = false;
  };

  static ReduceLaunch launch_of(const ReduceStep& step, const Workspace& workspace,
                                std::uint64_t* results) {
    const std::uint64_t size = size_of(step.chunk.dtype);
    const auto word = [results](int sum) { return sum < 0 ? nullptr : results + sum; };
    ReduceLaunch launch{step.chunk.dtype, step.reduction, step.divisor, step.chunk.bytes / size};
    for (const ReduceStep::Operand& input : step.inputs) {
      launch.inputs.at(launch.input_count) = workspace.address(input.place);
      launch.input_sums.at(launch.input_count) = word(input.sum);
      launch.wide_inputs.at(launch.input_count++) = input.wide;
    }
    launch.output = workspace.address(step.output.place);
    launch.wide_output = step.output.wide;
    launch.output_sum = word(step.output.sum);
    launch.exact = step.exact;
    launch.first_element = step.chunk.offset / size;
    return launch;
  }

  /// Tables of about the same size then fit the same memory.
  static constexpr std::uint64_t table_step = 4096;

  Plan plan_;
  bool ignores_checks_ = false;
  Results results_;
  std::vector<Sequence> sequences_;  // By stream.
  std::vector<int> positions_;       // By step.
  std::vector<TableEntry> entries_;  // By step.
  std::vector<Table> tables_;        // By rank.
};

}  // namespace dp::detail
