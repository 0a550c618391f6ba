#include "faults/episode.hpp"

#include <optional>
#include <stdexcept>

#include "dp/replicator.hpp"
#include "faults/audit.hpp"
#include "faults/trial.hpp"

namespace dp::test {
namespace {

class Episode {
 public:
  Episode(std::uint64_t seed, Tally& tally)
      : tally_(tally),
        dice_(seed),
        scenario_(draw_scenario(dice_, seed)),
        oracle_(scenario_),
        machine_(scenario_.machine),
        rig_(machine_, scenario_.ranks) {}

  std::string story() const { return to_string(scenario_) + "\n" + story_; }

  void play() {
    const auto& link = scenario_.callers_link;
    if (link) demand(machine_.enable_peer(link->first, link->second) == 0, "the caller's link");
    for (const sim::Fault& fault : scenario_.faults) machine_.inject(fault);
    Options options = scenario_.options;
    options.backend = machine_.backend();
    options.log = [this](std::string_view line) { story_.append("  ").append(line) += '\n'; };
    attempt("construction", Demand::proofs, [&] { replicator_.emplace(scenario_.ranks, options); });
    for (int i = 0; replicator_ && !wreck_ && i < scenario_.operations; ++i) {
      if (i > 0 && dice_.percent(12)) reprobe();
      if (!wreck_) operate();
    }
    if (replicator_ && wreck_) check_later_calls();
    replicator_.reset();
    expect_none(misconduct(machine_));
    if (!wreck_ && !oracle_.gpu_may_be_dead()) expect_none(leftovers(machine_));
    if (link) demand(machine_.peer_enabled(link->first, link->second), "the caller's link closed");
  }

 private:
  static void demand(bool holds, const std::string& otherwise) {
    if (!holds) throw std::logic_error(otherwise);
  }
  static void expect_none(const std::string& problem) { demand(problem.empty(), problem); }

  /// Returns what() of an error that the faults excuse, or nothing if the call succeeded.
  template <class Call>
  std::optional<std::string> attempt(const std::string& name, Demand asks, Call call) {
    story_ += name + "\n";
    std::optional<std::string> message;
    const auto judge = [&](const Error& error, const char* type, bool excused) {
      demand(excused, std::string("no fault excuses this ") + type + ": " + error.what());
      ++tally_[type];
      story_.append("  ").append(message.emplace(error.what())) += '\n';
    };
    try {
      const auto catch_up =
          gsl::finally([&] { oracle_.advance(machine_.statistics().operations); });
      call();
    } catch (const NoDevice& error) {
      judge(error, "NoDevice", oracle_.excuses_no_device());
    } catch (const OutOfMemory& error) {
      const bool for_results = trial_ && trial_->call().style == Trial::Style::allocating;
      judge(error, "OutOfMemory", oracle_.excuses_out_of_memory(for_results));
    } catch (const Timeout& error) {
      judge(error, "Timeout", caller_is_slow_);
    } catch (const TransferError& error) {
      judge(error, "TransferError", oracle_.excuses_transfer_error(asks));
    } catch (const Unrecoverable& error) {
      judge(error, "Unrecoverable", oracle_.excuses_unrecoverable(asks));
      wreck_ = error;
    }
    if (asks == Demand::proofs) oracle_.note_proofs();
    if (replicator_) check_report();
    check_machine();
    return message;
  }

  void reprobe() {
    const bool heals = dice_.percent(50) && !oracle_.gpu_may_be_dead();
    if (heals) {
      machine_.clear_faults();
      oracle_.heal();
    }
    attempt(heals ? "reprobe without faults" : "reprobe", Demand::proofs,
            [this] { replicator_->reprobe(); });
  }

  void operate() {
    // What hangs may still write, so a trial's memory lasts as long as the machine.
    trial_.emplace(rig_, dice_, Trial::draw(dice_, rig_.size(), scenario_.elements));
    Trial& trial = *trial_;
    const Streams streams = dice_.percent(50) ? rig_.streams() : Streams{};
    caller_is_slow_ = dice_.percent(2);
    if (caller_is_slow_ || dice_.percent(20)) {
      const int rank = dice_.below(rig_.size());
      const Options& options = scenario_.options;
      machine_.enqueue(
          rig_.device(rank), streams.empty() ? nullptr : streams[rank], [] {},
          3 * (caller_is_slow_ ? options.caller_timeout : options.transfer_timeout));
    }
    const Report before = replicator_->report();
    const std::uint64_t begun = machine_.statistics().operations;
    const std::optional<std::string> error =
        attempt(trial.text(), trial.demand(), [&] { trial.run(*replicator_, streams); });
    const Report after = replicator_->report();
    demand(after.operations == before.operations + (error ? 0 : 1), "operations are miscounted");

    if (error) {
      // Late writes, if there are any, land now.
      demand(machine_.drain() || wreck_, "work is stuck after an error that can be recovered");
      expect_none(trial.damage(mentions(*error, "replaced the inputs")));
      if (wreck_ && machine_.statistics().operations > begun &&
          trial.call().style != Trial::Style::allocating) {
        expect_none(trial.not_among(wreck_->unsafe_buffers()));
      }
    } else {
      demand(machine_.idle(), "a call returned with work in flight");
      const bool by_nccl = after[Transport::nccl].bytes > before[Transport::nccl].bytes;
      const bool blind = by_nccl && reduces(trial.call().op) && oracle_.nccl_may_lie();
      const bool verified = after.verified_operations > before.verified_operations;
      demand(!verified || !by_nccl || trial.demand() != Demand::fold_to_one,
             "a reduction that cannot be checked counts as verified");
      expect_none(blind ? trial.disagreement() + trial.damage(true) : trial.wrong_results());
      ++tally_[blind ? "operations checked for agreement only" : "operations checked in full"];
      for (const Transport transport : all_transports) {
        if (after[transport].bytes == before[transport].bytes) continue;
        demand(oracle_.may_use(transport), std::string(to_string(transport)) + " is not allowed");
        ++tally_[std::string(to_string(transport))];
      }
    }
    if (!wreck_) trial_.reset();
  }

  void check_report() {
    const Report report = replicator_->report();
    for (; fallbacks_ < report.fallback_count; ++fallbacks_) {
      const std::uint64_t back = report.fallback_count - fallbacks_;
      if (back > report.fallbacks.size()) continue;
      const Fallback& fallback = report.fallbacks[report.fallbacks.size() - back];
      demand(oracle_.excuses(fallback), "no fault excuses this fallback: " + fallback.reason);
      demand(mentions(story_, fallback.reason), "not logged: " + fallback.reason);
      ++tally_[std::string(to_string(fallback.cause))];
    }
    demand(report.scratch_bytes <=
               std::max<std::uint64_t>(8 * scenario_.options.bucket_bytes, 8 << 10),
           "scratch memory is " + std::to_string(report.scratch_bytes) + " bytes");
    demand(report.staging_bytes <= scenario_.options.staging_bytes,
           "staging takes " + std::to_string(report.staging_bytes) + " bytes");
  }

  void check_machine() const {
    expect_none(misconduct(machine_));
    const sim::Statistics statistics = machine_.statistics();
    const std::uint64_t cap = scenario_.options.max_busy_gpus;
    demand(cap == 0 || statistics.busy_gpus.peak <= cap, "too many GPUs were busy");
    demand(statistics.bounced_bytes == 0, "a peer copy took a link that is not open");
    for (const auto& [a, b] : scenario_.options.avoid_links) {
      const auto& bytes = statistics.link_bytes;
      demand(bytes[a.ordinal()][b.ordinal()] + bytes[b.ordinal()][a.ordinal()] == 0,
             "an avoided link carried bytes");
    }
  }

  void check_later_calls() {
    const sim::Statistics before = machine_.statistics();
    try {
      replicator_->reprobe();
    } catch (const Unrecoverable&) {
      demand(machine_.statistics().driver_calls == before.driver_calls, "CUDA was called again");
      return;
    }
    demand(false, "a call succeeded after an unrecoverable error");
  }

  Tally& tally_;
  Dice dice_;
  Scenario scenario_;
  Oracle oracle_;
  sim::Machine machine_;
  Rig rig_;
  std::string story_;
  std::optional<Trial> trial_;
  std::optional<Replicator> replicator_;
  std::optional<Unrecoverable> wreck_;
  std::uint64_t fallbacks_ = 0;
  bool caller_is_slow_ = false;
};

}  // namespace

std::string play_episode(std::uint64_t seed, Tally& tally) {
  Episode episode(seed, tally);
  try {
    episode.play();
  } catch (const std::exception& problem) {
    return problem.what() + ("\n" + episode.story());
  }
  return "";
}

}  // namespace dp::test
