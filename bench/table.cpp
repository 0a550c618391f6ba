#include "table.hpp"

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <set>
#include <sstream>

namespace dp::bench {
namespace {

constexpr std::size_t most_problems_shown = 6;

bool missed(const Line& line) { return line.target && !(line.dp <= *line.target); }

void print_line(const Line& line) {
  const auto cell = [](std::optional<double> value) { return value ? figure(*value) : "-"; };
  std::string verdict = !line.target ? "" : missed(line) ? " MISSED" : " met";
  if (!line.note.empty()) verdict += " (" + line.note + ")";
  std::printf(" %-21s %6s %6s %6s%s\n", line.name.c_str(), figure(line.dp).c_str(),
              cell(line.baseline).c_str(), cell(line.target).c_str(), verdict.c_str());
}

}  // namespace

std::string figure(double value) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(value < 10 ? 2 : value < 100 ? 1 : 0) << value;
  return text.str();
}

void Table::add(const std::string& name, std::function<Result()> measure) {
  benchmark::RegisterBenchmark(name.c_str(),
                               [this, name, measure = std::move(measure)](benchmark::State& state) {
                                 record(state, name, measure);
                               })
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

void Table::record(benchmark::State& state, const std::string& name,
                   const std::function<Result()>& measure) {
  while (state.KeepRunning()) {
    try {
      const Result result = measure();
      state.SetIterationTime(result.microseconds * 1e-6);
      for (const auto& [counter, value] : result.counters) state.counters[counter] = value;
      lines_.insert(lines_.end(), result.lines.begin(), result.lines.end());
    } catch (const Skip& skip) {
      ++skipped_;
      note_problem(name, std::string("skipped: ") + skip.what());
      // Google Benchmark 1.7 has no other way to skip.
      state.SkipWithError((std::string("skipped: ") + skip.what()).c_str());
    } catch (const std::exception& error) {
      ++failed_;
      note_problem(name, std::string("FAILED: ") + error.what());
      state.SkipWithError(error.what());
    }
  }
}

void Table::note_problem(const std::string& name, const std::string& message) {
  const auto same = std::find_if(problems_.begin(), problems_.end(),
                                 [&](const Problem& seen) { return seen.message == message; });
  (same != problems_.end() ? *same : problems_.emplace_back(Problem{message, {}}))
      .names.push_back(name);
}

int Table::run() {
  benchmark::AddCustomContext("machine", machine_);
  const std::size_t count = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  if (!lines_.empty() || !problems_.empty()) print();
  return count == 0 || failed_ > 0 ? 1 : 0;
}

void Table::print() const {
  std::printf("\n%s\n %-19s %6s %8s %6s\n", machine_.c_str(), "row", "dp", "baseline", "target");
  std::set<std::string> printed;
  for (const Line& first : lines_) {
    if (!printed.insert(first.group).second) continue;
    std::printf("%s\n", first.group.c_str());
    for (const Line& line : lines_) {
      if (line.group == first.group) print_line(line);
    }
  }
  for (std::size_t i = 0; i < std::min(problems_.size(), most_problems_shown); ++i) {
    const auto& [message, names] = problems_[i];
    const std::string others =
        names.size() > 1 ? " and " + std::to_string(names.size() - 1) + " more" : "";
    std::printf("%s%s %.200s\n", names.front().c_str(), others.c_str(), message.c_str());
  }
  if (problems_.size() > most_problems_shown) std::printf("More messages are further up.\n");
  const auto targets = std::count_if(lines_.begin(), lines_.end(),
                                     [](const Line& line) { return line.target.has_value(); });
  const auto misses = std::count_if(lines_.begin(), lines_.end(), missed);
  std::printf("%td met, %td missed, %d failed, %d skipped\n", targets - misses, misses, failed_,
              skipped_);
  std::fflush(stdout);
}

}  // namespace dp::bench
