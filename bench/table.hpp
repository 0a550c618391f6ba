#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace dp::bench {

/// Thrown by a benchmark that this machine cannot run.
struct Skip : std::runtime_error {
  using runtime_error::runtime_error;
};

/// One line of the closing table. Lower figures are better.
struct Line {
  std::string group;  ///< The heading: what is measured, in which unit, against what.
  std::string name;
  double dp = 0;
  std::optional<double> baseline = std::nullopt;
  std::optional<double> target = std::nullopt;  ///< The most that dp may take.
  std::string note = "";
};

/// What a benchmark leaves for Google Benchmark's output and for the closing table.
struct Result {
  double microseconds = 0;  ///< dp's.
  std::vector<std::pair<std::string, double>> counters;
  std::vector<Line> lines;
};

/// Registers benchmarks, and sums up those that ran.
class Table {
 public:
  /// `machine` says what the figures rest on, and labels each of them.
  explicit Table(std::string machine) : machine_(std::move(machine)) {}

  /// `measure` takes its own samples, and runs only if the filter matches. If it throws, the other
  /// benchmarks go on.
  void add(const std::string& name, std::function<Result()> measure);

  /// Runs them and prints the table. The exit status is 1 for a failure, but not for a miss.
  int run();

 private:
  struct Problem {
    std::string message;
    std::vector<std::string> names;
  };

  void record(benchmark::State& state, const std::string& name,
              const std::function<Result()>& measure);
  void note_problem(const std::string& name, const std::string& message);
  void print() const;

  std::string machine_;
  std::vector<Line> lines_;
  std::vector<Problem> problems_;
  int failed_ = 0;
  int skipped_ = 0;
};

/// At least three significant digits, and no exponent.
std::string figure(double value);

}  // namespace dp::bench
