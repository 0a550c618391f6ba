#include "command/sweep.hpp"

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>

#include "command/checked_calls.hpp"

namespace dp::command {
namespace {

void show_progress(const Sweep& sweep, const std::string& text) {
  if (sweep.processes == nullptr || sweep.processes->rank() == 0) command::show_progress(text);
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
double bus_factor(CollectiveKind kind, int ranks) {
  if (kind == CollectiveKind::broadcast || kind == CollectiveKind::reduce) return 1;
  return (kind == CollectiveKind::all_reduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

/// What one column times: a Replicator, or the ranks of a Communicator with a stream each.
class Subject {
 public:
  Subject(const Sweep& sweep, const Options& options) : sweep_(sweep), options_(options) {
    if (sweep.mode == Mode::blocking) {
      replicator_.emplace(sweep.devices, options);
      return;
    }
    if (sweep.processes == nullptr) {
      ranks_ = Communicator::all(sweep.devices, options);
    } else {
      const int rank = sweep.processes->rank();
      ranks_ = {Communicator::from_id(of_all(CommunicatorId::make())[0], rank,
                                      sweep.processes->size(), sweep.devices[rank], options)};
    }
  }

  Report report() const { return replicator_ ? replicator_->report() : ranks_[0].report(); }

  Measurement measure(SweepRow& row) {
    if (!replicator_) {
      const CheckedCalls calls(ranks_, options_, row.operation, row.bytes, sweep_.model,
                               of_all(std::random_device()())[0]);
      double queueing = 0;
      Measurement cell =
          measure(row, calls, [&](int times) { queueing = calls.run(times).count(); });
      cell.host_seconds = queueing / sweep_.iterations / static_cast<double>(ranks_.size());
      return cell;
    }
    const CheckedOperation operation =
        sweep_.model.empty()
            ? CheckedOperation(*replicator_, row.operation, row.bytes, sweep_.checked)
            : CheckedOperation(*replicator_, row.operation, sweep_.model, sweep_.checked);
    return measure(row, operation, [&](int times) {
      for (int i = 0; i < times; ++i) operation.run();
    });
  }

 private:
  Driver& driver() const { return *options_.backend.driver(); }

  /// Every process's value. It waits for them.
  template <class T>
  std::vector<T> of_all(const T& own) const {
    return sweep_.processes != nullptr ? sweep_.processes->all_gather(own) : std::vector{own};
  }
  /// Each simulated process has a clock of its own, so processes read the machine's.
  Duration now() const {
    return sweep_.processes != nullptr ? std::chrono::steady_clock::now().time_since_epoch()
                                       : driver().now();
  }
  Duration latest(Duration own) const {
    const std::vector<Duration> all = of_all(own);
    return *std::max_element(all.begin(), all.end());
  }

  template <class Checked, class Run>
  Measurement measure(SweepRow& row, const Checked& work, Run run) const {
    row.bytes = work.bytes();
    const std::uint64_t earlier_fallbacks = report().fallback_count;
    run(sweep_.warmups);
    if (sweep_.checked && sweep_.warmups > 0) work.overwrite_outputs();
    // The report has all processes' bytes, so it is read while none is in a call.
    of_all(0);
    const Report before = report();
    of_all(0);
    // Processes wake from that wait at different times, so the clock starts with the last.
    const Duration own_start = now();
    run(sweep_.iterations);
    const Duration end = latest(now());
    const std::chrono::duration<double> time = end - latest(own_start);
    const Report after = report();

    Measurement cell;
    cell.seconds = time.count() / sweep_.iterations;
    cell.algorithm_rate = cell.seconds > 0 ? static_cast<double>(row.bytes) / cell.seconds : 0;
    cell.bus_rate =
        cell.algorithm_rate * bus_factor(row.operation, static_cast<int>(sweep_.devices.size()));
    if (sweep_.checked) {
      const std::vector<std::uint64_t> wrong = of_all(work.wrong_bytes());
      cell.wrong_bytes = std::accumulate(wrong.begin(), wrong.end(), std::uint64_t{0});
    }
    for (std::size_t i = 0; i < all_transports.size(); ++i) {
      cell.carried[i] = after[all_transports[i]].bytes - before[all_transports[i]].bytes;
      if (all_transports[i] != options_.transports[0] && cell.carried[i] != 0)
        cell.fell_back = true;
    }
    cell.route = after.last_route;
    const std::uint64_t fired = after.fallback_count - earlier_fallbacks;
    for (std::size_t i = 0; i < after.fallbacks.size(); ++i) {
      if (after.fallbacks.size() - i <= fired) cell.fallbacks.push_back(after.fallbacks[i].cause);
    }
    return cell;
  }

  const Sweep& sweep_;
  const Options& options_;
  std::optional<Replicator> replicator_;
  std::vector<Communicator> ranks_;
};

/// A Communicator gives NCCL only large calls, so it also gets the later columns' transports.
std::vector<Transport> allowed_in(const Sweep& sweep, const SweepColumn& column) {
  std::vector<Transport> allowed{column.transport};
  for (const SweepColumn& later : sweep.columns) {
    if (sweep.mode != Mode::blocking && &later > &column) allowed.push_back(later.transport);
  }
  if (allowed.back() != Transport::staged) allowed.push_back(Transport::staged);
  return allowed;
}

void measure_column(Sweep& sweep, SweepColumn& column, Options options, std::size_t done) {
  const std::string name(to_string(column.transport));
  options.transports = allowed_in(sweep, column);
  options.measure_budget = Duration::zero();  // Each column is one route, however fast others are.
  options.log = nullptr;                      // Fallbacks are listed under the table.
  show_progress(sweep, "starting " + name);
  Subject subject(sweep, options);
  const TransportReport state = sweep.report.emplace(subject.report())[column.transport];
  if (!state.available) column.problem = state.reason;
  for (std::size_t i = 0; state.available && i < sweep.rows.size(); ++i) {
    SweepRow& row = sweep.rows[i];
    show_progress(sweep, "[" + std::to_string(done + i + 1) + "/" +
                             std::to_string(sweep.rows.size() * sweep.columns.size()) + "] " +
                             name + " " + std::string(name_of(row.operation)) + " " +
                             bytes_text(row.bytes));
    column.cells.push_back(subject.measure(row));
    if (column.cells.back().wrong_bytes > 0U) sweep.failed = true;
  }
  for (const Fallback& fallback : subject.report().fallbacks) {
    add_distinct(sweep.fallbacks, fallback);
  }
}

}  // namespace

void measure(Sweep& sweep, const Options& options) {
  // The safest transport goes first, so that its figures survive if another poisons the process.
  std::size_t done = 0;
  for (auto column = sweep.columns.rbegin(); column != sweep.columns.rend(); ++column) {
    if (sweep.report && options.backend.driver()->process().poisoned()) {
      column->problem = "not tried, since CUDA was beyond use";
      continue;
    }
    if (sweep.processes != nullptr && sweep.processes->failure()) {
      column->problem = "not tried, since a process had failed";
      continue;
    }
    try {
      measure_column(sweep, *column, options, done);
    } catch (const Error& error) {
      show_progress(sweep, "");
      if (!sweep.report) throw;
      if (sweep.processes != nullptr) sweep.processes->fail(std::current_exception());
      column->problem = without_call(error.what());
      sweep.failed = true;
    }
    done += sweep.rows.size();
  }
  show_progress(sweep, "");
}

}  // namespace dp::command
