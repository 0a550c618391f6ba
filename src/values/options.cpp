#include "dp/options.hpp"

#include <algorithm>
#include <cstdio>

#include "dp/error.hpp"
#include "values/settings.hpp"

namespace dp {
namespace {

// Each of these says what is wrong with a value, or nothing. They serve the variables and the
// fields alike, so that both have the same limits.

std::string transports_problem(const std::vector<Transport>& transports) {
  if (transports.empty()) return "is empty, but must hold nccl, p2p or staged";
  for (const Transport transport : transports) {
    if (static_cast<std::size_t>(transport) >= all_transports.size()) {
      return "holds a value that is no transport";
    }
    if (std::count(transports.begin(), transports.end(), transport) > 1) {
      return "names " + std::string(to_string(transport)) + " twice";
    }
  }
  return "";
}

std::string avoided_links_problem(const std::vector<std::pair<Device, Device>>& links) {
  for (const auto& [a, b] : links) {
    if (a == b || a.ordinal() < 0 || b.ordinal() < 0) {
      return "pairs " + to_string(a) + " with " + to_string(b) +
             ", but a link joins two different GPUs";
    }
  }
  return "";
}

std::string peer_cap_problem(int cap) { return cap < 0 || cap > 8 ? "must be 0 to 8" : ""; }

std::string busy_cap_problem(int cap) { return cap < 0 ? "must not be negative" : ""; }

std::string timeout_problem(Duration timeout) {
  if (timeout <= Duration::zero()) return "must be above zero";
  return timeout > detail::longest_timeout ? "must be at most a year (8760h)" : "";
}

std::string budget_problem(Duration budget) {
  if (budget < Duration::zero()) return "must not be negative";
  return budget == Duration::zero() ? "" : timeout_problem(budget);
}

std::string bucket_problem(std::uint64_t bytes) {
  return bytes < 256 || bytes > (std::uint64_t{1} << 30) ? "must be 256 B to 1 GiB" : "";
}

std::string staging_problem(std::uint64_t bytes) {
  return bytes < (64U << 10) || bytes > (std::uint64_t{16} << 30) ? "must be 64 KiB to 16 GiB" : "";
}

std::string path_problem(const std::string& path) {
  return path.find('\0') != std::string::npos ? "holds a NUL character" : "";
}

template <class Field, class Check>
void read_setting(const detail::Setting& setting, Field& field,
                  Field (detail::Setting::*read)() const, Check check) {
  if (!setting) return;
  field = (setting.*read)();
  if (const std::string problem = check(field); !problem.empty()) setting.refuse(problem);
}

// It writes once, so that lines from several threads do not mix.
void log_to_stderr(std::string_view warning) {
  std::string line = "dp: " + std::string(warning);
  std::replace_if(
      line.begin(), line.end(), [](char c) { return c == '\n' || c == '\r'; }, ' ');
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace

Options::Options() : log(log_to_stderr) {
  using detail::Setting;
  const char* const a_time = "a time in ns, us, ms, s, min or h, such as 500ms, 1.5s or 10min";
  const char* const a_size = "a size, such as 65536, 512k, 8M or 1GiB";

  if (const Setting setting{"DP_TRANSPORTS",
                            "a list of nccl, p2p and staged, such as p2p,staged"}) {
    read_setting(setting, transports, &Setting::transports, transports_problem);
    fixed_order = true;
  }
  read_setting({"DP_AVOID_LINKS", "pairs of GPU numbers, such as 0-1,2-3"}, avoid_links,
               &Setting::links, avoided_links_problem);
  read_setting({"DP_PEER_CAP", "a number of peers, such as 4"}, peer_cap, &Setting::small_count,
               peer_cap_problem);
  read_setting({"DP_ERROR_GRACE", a_time}, error_grace, &Setting::duration, timeout_problem);
  read_setting({"DP_CALLER_TIMEOUT", a_time}, caller_timeout, &Setting::duration, timeout_problem);
  read_setting({"DP_TRANSFER_TIMEOUT", a_time}, transfer_timeout, &Setting::duration,
               timeout_problem);
  read_setting({"DP_NCCL_TIMEOUT", a_time}, nccl_timeout, &Setting::duration, timeout_problem);
  read_setting({"DP_BUCKET_BYTES", a_size}, bucket_bytes, &Setting::bytes, bucket_problem);
  read_setting({"DP_STAGING_BYTES", a_size}, staging_bytes, &Setting::bytes, staging_problem);

  if (const Setting setting{"DP_MAX_BUSY_GPUS", "a number of GPUs, or 0 for no cap"}) {
    max_busy_gpus = setting.is_off() ? 0 : setting.small_count();
  }
  if (const Setting setting{"DP_MEASURE", "on, off, or a time such as 500ms or 5s"}) {
    if (setting.is_off()) {
      measure_budget = Duration::zero();
    } else if (!setting.is_on()) {
      read_setting(setting, measure_budget, &Setting::duration, budget_problem);
    }
  }
  if (const Setting setting{"DP_PROVE", "on or off"}) prove = setting.flag();
  if (const Setting setting{"DP_COPY_ENGINES", "on or off"}) copy_engines = setting.flag();
  if (const Setting setting{"DP_REPEATABLE", "on or off"}) repeatable = setting.flag();
  if (const Setting setting{"DP_CHILD_PROVER", "auto, on, off, or the path of the dp command"}) {
    if (setting.is_off()) {
      child_prover.clear();
    } else if (!setting.is("auto")) {
      child_prover = setting.is_on() ? "dp" : setting.text();
    }
  }
  if (const Setting setting{"DP_VERIFY", "off, always, or N for every Nth operation"}) {
    if (setting.is_on() || setting.is("always")) {
      verify_every = 1;
    } else {
      verify_every = setting.is_off() ? 0 : setting.count();
    }
  }
  if (const Setting setting{"DP_JOURNAL", "the path of a file, such as ./dp.journal, or off"}) {
    if (setting.is_on()) setting.refuse("looks like a switch");
    if (!setting.is_off()) journal = setting.text();
  }
  if (const Setting setting{"DP_NCCL_PATH", "the path of a library"}) nccl_path = setting.text();
  if (const Setting setting{"DP_LOG", "stderr or off"}) {
    if (setting.is_off()) {
      log = nullptr;
    } else if (!setting.is("stderr") && !setting.is_on()) {
      setting.refuse("is no known sink");
    }
  }
}

void detail::check_options(std::string_view call, const Options& options) {
  const auto check = [call](const char* field, const std::string& problem,
                            const std::string& value = "") {
    if (problem.empty()) return;
    throw InvalidArgument(call, std::string("options.") + field,
                          value.empty() ? problem : "is " + value + ", but " + problem);
  };
  const auto check_timeout = [&](const char* field, Duration timeout) {
    check(field, timeout_problem(timeout), std::to_string(timeout.count()) + " ns");
  };
  check("transports", transports_problem(options.transports));
  check("avoid_links", avoided_links_problem(options.avoid_links));
  check("peer_cap", peer_cap_problem(options.peer_cap), std::to_string(options.peer_cap));
  check_timeout("error_grace", options.error_grace);
  check_timeout("caller_timeout", options.caller_timeout);
  check_timeout("transfer_timeout", options.transfer_timeout);
  check_timeout("nccl_timeout", options.nccl_timeout);
  check("measure_budget", budget_problem(options.measure_budget),
        std::to_string(options.measure_budget.count()) + " ns");
  check("bucket_bytes", bucket_problem(options.bucket_bytes), std::to_string(options.bucket_bytes));
  check("staging_bytes", staging_problem(options.staging_bytes),
        std::to_string(options.staging_bytes));
  check("max_busy_gpus", busy_cap_problem(options.max_busy_gpus),
        std::to_string(options.max_busy_gpus));
  check("child_prover", path_problem(options.child_prover));
  check("journal", path_problem(options.journal));
  check("nccl_path", path_problem(options.nccl_path));
  check("backend", options.backend.driver() ? "" : "is empty: it was moved from");
}

}  // namespace dp
