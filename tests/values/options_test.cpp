#include "dp/options.hpp"

#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdio>
#include <cstdlib>
#include <gsl/util>
#include <optional>

#include "dp/error.hpp"
#include "support/temporary_file.hpp"

namespace dp::test::options_cases {

using Catch::Matchers::ContainsSubstring;
using namespace std::chrono_literals;

static Options with(const char* name, const char* value) {
  const char* found = std::getenv(name);
  const auto before = found ? std::optional<std::string>(found) : std::nullopt;
  const auto restore =
      gsl::finally([&] { before ? setenv(name, before->c_str(), 1) : unsetenv(name); });
  setenv(name, value, 1);
  return {};
}

TEST_CASE("Transports and links are read as people type them", "[unit][options]") {
  for (const char* text : {"staged,p2p", " Staged , P2P, ", "staged p2p", "\"staged,p2p\"\r"}) {
    CAPTURE(text);
    CHECK(with("DP_TRANSPORTS", text).transports == std::vector{Transport::staged, Transport::p2p});
  }
  CHECK(with("DP_TRANSPORTS", "  ").transports.size() == 3);
  CHECK(with("DP_TRANSPORTS", "nccl,p2p,staged").fixed_order);
  for (const char* blank : {"  ", "\"\""}) CHECK_FALSE(with("DP_TRANSPORTS", blank).fixed_order);
  const std::vector<std::pair<Device, Device>> links{{0, 1}, {12, 3}};
  CHECK(with("DP_AVOID_LINKS", "0-1,12-3").avoid_links == links);
  CHECK(with("DP_AVOID_LINKS", " 0 - 1 , 12 -3,").avoid_links == links);
}

TEST_CASE("Sizes and times take units", "[unit][options]") {
  for (const char* text : {"8M", "8MiB", "8 mb", "8192k", "8388608", "8.0Mi,", "0.0078125G"}) {
    CAPTURE(text);
    CHECK(with("DP_BUCKET_BYTES", text).bucket_bytes == 8 << 20);
  }
  CHECK(with("DP_STAGING_BYTES", "16G").staging_bytes == std::uint64_t{16} << 30);
  CHECK(with("DP_TRANSFER_TIMEOUT", "500ms").transfer_timeout == 500ms);
  CHECK(with("DP_TRANSFER_TIMEOUT", ".1s").transfer_timeout == 100ms);
  CHECK(with("DP_NCCL_TIMEOUT", "1.5 S").nccl_timeout == 1500ms);
  CHECK(with("DP_CALLER_TIMEOUT", "20min").caller_timeout == 20min);
  CHECK(with("DP_CALLER_TIMEOUT", "8760h").caller_timeout == 8760h);
  CHECK(with("DP_ERROR_GRACE", "2min").error_grace == 2min);
  CHECK(with("DP_ERROR_GRACE", " ").error_grace == 60s);
}

TEST_CASE("Switches, counts and paths are read", "[unit][options]") {
  CHECK_FALSE(with("DP_PROVE", "OFF").prove);
  CHECK(with("DP_PROVE", "1").prove);
  CHECK(with("DP_COPY_ENGINES", "on").copy_engines);
  CHECK(with("DP_REPEATABLE", "On").repeatable);
  CHECK_FALSE(with("DP_REPEATABLE", "0").repeatable);
  CHECK_FALSE(with("DP_REPEATABLE", " ").repeatable);
  CHECK(with("DP_VERIFY", "Always").verify_every == 1);
  CHECK(with("DP_VERIFY", "off").verify_every == 0);
  CHECK(with("DP_VERIFY", "100").verify_every == 100);
  CHECK(with("DP_PEER_CAP", "0").peer_cap == 0);
  CHECK(with("DP_MAX_BUSY_GPUS", " 2 ").max_busy_gpus == 2);
  CHECK(with("DP_JOURNAL", " My Runs/A.log\r").journal == "My Runs/A.log");
  CHECK(with("DP_JOURNAL", "off").journal.empty());
  CHECK(with("DP_NCCL_PATH", "/opt/NCCL/libnccl.so").nccl_path == "/opt/NCCL/libnccl.so");
  CHECK(with("DP_CHILD_PROVER", " ").child_prover == "auto");
  CHECK(with("DP_CHILD_PROVER", "Auto").child_prover == "auto");
  CHECK(with("DP_CHILD_PROVER", "On").child_prover == "dp");
  CHECK(with("DP_CHILD_PROVER", "/opt/My dp").child_prover == "/opt/My dp");
  CHECK(with("DP_CHILD_PROVER", "0").child_prover.empty());
  CHECK_FALSE(with("DP_LOG", "off").log);
}

TEST_CASE("A malformed variable is named with its value and what it takes", "[unit][options]") {
  const std::vector<std::array<const char*, 3>> cases{
      {"DP_TRANSPORTS", "p2p,host", "unknown transport \"host\""},
      {"DP_TRANSPORTS", "p2p,P2P", "p2p twice"},
      {"DP_TRANSPORTS", ",", "names nothing"},
      {"DP_AVOID_LINKS", "1-1", "two different GPUs"},
      {"DP_AVOID_LINKS", "0-1,1-0", "twice"},
      {"DP_AVOID_LINKS", "0,1", "where a pair belongs"},
      {"DP_AVOID_LINKS", "0-1-2", "where a number belongs"},
      {"DP_AVOID_LINKS", "0-4294967297", "too large"},
      {"DP_PEER_CAP", "9", "0 to 8"},
      {"DP_MAX_BUSY_GPUS", "-1", "not a whole number"},
      {"DP_PROVE", "maybe", "neither on nor off"},
      {"DP_REPEATABLE", "always", "neither on nor off"},
      {"DP_VERIFY", "18446744073709551616", "too large"},
      {"DP_TRANSFER_TIMEOUT", "10", "no unit: add one, as in 10s"},
      {"DP_TRANSFER_TIMEOUT", "0", "no unit, and must be above zero"},
      {"DP_TRANSFER_TIMEOUT", "600000000", "as in 600000000ms."},
      {"DP_TRANSFER_TIMEOUT", "600000000000", "at most a year"},
      {"DP_TRANSFER_TIMEOUT", "0s", "above zero"},
      {"DP_TRANSFER_TIMEOUT", "-1s", "positive"},
      {"DP_TRANSFER_TIMEOUT", "1,5s", "comma"},
      {"DP_NCCL_TIMEOUT", "1m30s", "unknown unit"},
      {"DP_CALLER_TIMEOUT", "9000h", "at most a year"},
      {"DP_CALLER_TIMEOUT", "9223372036.9s", "too large"},
      {"DP_ERROR_GRACE", "60", "no unit"},
      {"DP_ERROR_GRACE", "0s", "above zero"},
      {"DP_ERROR_GRACE", "9000h", "at most a year"},
      {"DP_BUCKET_BYTES", "32", "256 B to 1 GiB"},
      {"DP_BUCKET_BYTES", "1.024", "whole number of bytes"},
      {"DP_BUCKET_BYTES", "17179869185G", "too large"},
      {"DP_STAGING_BYTES", "8Mbit", "unknown unit"},
      {"DP_JOURNAL", "1", "switch"},
      {"DP_LOG", "debug", "stderr or off"},
  };
  for (const auto& row : cases) {
    CHECK_THROWS_WITH(with(row[0], row[1]),
                      ContainsSubstring(std::string(row[0]) + " is \"" + row[1] + "\"") &&
                          ContainsSubstring(row[2]) && ContainsSubstring("It takes"));
  }
}

TEST_CASE("A field out of range is named", "[unit][options]") {
  const auto refused = [](void (*change)(Options&)) -> std::string {
    Options options;
    change(options);
    try {
      detail::check_options("call", options);
    } catch (const InvalidArgument& error) {
      return error.argument();
    }
    return "nothing";
  };
  CHECK(refused([](Options&) {}) == "nothing");
  CHECK(refused([](Options& o) { o.transports.clear(); }) == "options.transports");
  CHECK(refused([](Options& o) { o.transports.assign(2, Transport::p2p); }) ==
        "options.transports");
  CHECK(refused([](Options& o) { o.avoid_links.emplace_back(0, Device::host()); }) ==
        "options.avoid_links");
  CHECK(refused([](Options& o) { o.peer_cap = -1; }) == "options.peer_cap");
  CHECK(refused([](Options& o) { o.caller_timeout = Duration::max(); }) ==
        "options.caller_timeout");
  CHECK(refused([](Options& o) { o.transfer_timeout = 0s; }) == "options.transfer_timeout");
  CHECK(refused([](Options& o) { o.nccl_timeout = -1s; }) == "options.nccl_timeout");
  CHECK(refused([](Options& o) { o.measure_budget = -1s; }) == "options.measure_budget");
  CHECK(refused([](Options& o) { o.error_grace = 0s; }) == "options.error_grace");
  CHECK(refused([](Options& o) { o.bucket_bytes = 255; }) == "options.bucket_bytes");
  CHECK(refused([](Options& o) { o.staging_bytes = 65535; }) == "options.staging_bytes");
  CHECK(refused([](Options& o) { o.max_busy_gpus = -1; }) == "options.max_busy_gpus");
  CHECK(refused([](Options& o) { o.backend = Backend(nullptr); }) == "options.backend");
}

TEST_CASE("The budget for measuring is a time or a switch", "[unit][options]") {
  CHECK(with("DP_MEASURE", "500ms").measure_budget == 500ms);
  CHECK(with("DP_MEASURE", "off").measure_budget == 0s);
  CHECK(with("DP_MEASURE", "on").measure_budget == with("DP_MEASURE", "").measure_budget);
  CHECK_THROWS_AS(with("DP_MEASURE", "5"), InvalidArgument);
}

TEST_CASE("The default sink writes one line to stderr", "[unit][options]") {
  const TemporaryFile captured;
  std::FILE* file = std::fopen(captured.path().c_str(), "w");
  REQUIRE(file != nullptr);
  const Options options = with("DP_LOG", "");
  const int original = dup(STDERR_FILENO);
  dup2(fileno(file), STDERR_FILENO);
  options.log("100%s\nsure");
  dup2(original, STDERR_FILENO);
  close(original);
  std::fclose(file);
  CHECK(captured.read() == "dp: 100%s sure\n");
}

}  // namespace dp::test::options_cases
