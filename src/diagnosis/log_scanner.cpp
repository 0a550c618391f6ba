#include "diagnosis/log_scanner.hpp"

#include <algorithm>
#include <map>
#include <optional>

#include "diagnosis/log_lines.hpp"
#include "diagnosis/phrase_matcher.hpp"
#include "values/text.hpp"

namespace dp::detail::diagnosis {
namespace {

/// What to do when a phrase is found.
struct PhraseUse {
  enum class Kind : std::uint8_t {
    message,
    first_half,  ///< Of a message with a gap. The next phrase is its second half.
    second_half,
    xid,
    nccl_warning,
    traceback,
  };

  std::string_view phrase;
  Kind kind = Kind::message;
  std::size_t error = 0;
  PhraseMatcher::Match last = {};  ///< Kept for a first half.
};

/// The number in " (PCI:0000:3b:00): 79, pid=1", which is what follows "NVRM: Xid".
std::optional<int> xid_number(std::string_view text) {
  const std::size_t close = text.substr(0, 40).find(')');
  const std::size_t comma = text.find(',', close);
  if (close == std::string_view::npos || comma == std::string_view::npos) return std::nullopt;
  std::string digits;
  for (const char c : text.substr(close + 1, comma - close - 1)) {
    if (c > ' ' && c <= '~' && c != ':') digits += c;
  }
  int xid = 0;
  return read_number(digits, xid) && xid > 0 && xid < 1000 ? std::optional(xid) : std::nullopt;
}

/// Where "ValueError: ..." or the like starts its text, if the line ends a Python traceback.
std::optional<std::size_t> exception_column(std::string_view line) {
  if (line.find("except ") != std::string_view::npos) return std::nullopt;
  for (const std::string_view ending : {"Error", "Exception"}) {
    const std::size_t at = line.find(ending);
    if (at == std::string_view::npos || line.find("raise ") < at) continue;
    if (ending == "Error" && (at == 0 || line[at - 1] == ' ')) continue;  // It names no class.
    const std::size_t end = at + ending.size();
    if (trimmed(line.substr(end)).empty() || line[end] == ':') return end;
  }
  return std::nullopt;
}

std::string quote_of(std::string_view line, std::size_t column) {
  constexpr std::size_t most = 300;
  const std::size_t start =
      line.size() <= most ? 0 : std::min(column - std::min(column, most / 2), line.size() - most);
  std::string part(line.substr(start, most));
  // Byte order marks, the no-break space, and the one-character form of ESC[.
  for (const char* mark : {"\xEF\xBB\xBF", "\xFF\xFE", "\xFE\xFF", "\xC2\xA0", "\xC2\x9B"}) {
    replace_everywhere(part, mark, " ");
  }
  part = trimmed(part);
  const auto both_blank = [](char a, char b) { return a == ' ' && b == ' '; };
  part.erase(std::unique(part.begin(), part.end(), both_blank), part.end());
  return (start == 0 ? "" : "... ") + part + (start + most < line.size() ? " ..." : "");
}

/// A message may be wrapped, so each line is settled only after the next one has been read.
class LogScanner {
 public:
  LogScanner() : matcher_(list_phrases()) {}

  void read(std::uint64_t number, std::string_view text) {
    current_.number = number;
    current_.text = text;
    const std::uint64_t start = matcher_.letters_read();
    for (const PhraseMatcher::Match& match : matcher_.read(text)) take(match, start);
    if (in_traceback_) {
      current_.exception = exception_column(text);
      // Ctrl-C ends a traceback too, and is no failure.
      in_traceback_ =
          !current_.exception && text.find("KeyboardInterrupt") == std::string_view::npos;
    }
    settle_previous();
    std::swap(previous_, current_);
    previous_start_ = start;
  }

  std::vector<Occurrence> finish() {
    read(0, "");
    occurrences_.erase(std::remove_if(occurrences_.begin(), occurrences_.end(),
                                      [](const Occurrence& each) { return each.count == 0; }),
                       occurrences_.end());
    return std::move(occurrences_);
  }

 private:
  using Kind = PhraseUse::Kind;

  /// Each number is a column at which something ends. Beyond the text, it ends in the next line.
  struct Line {
    std::uint64_t number = 0;
    std::string text;
    std::map<std::size_t, std::size_t> errors;  // By position in the table.
    std::optional<std::size_t> xid;
    std::optional<std::size_t> nccl_warning;
    std::optional<std::size_t> exception;
  };

  std::vector<std::string_view> list_phrases() {
    uses_ = {{"NVRM: Xid", Kind::xid},
             {"NCCL WARN", Kind::nccl_warning},
             {"Traceback (most recent call last)", Kind::traceback}};
    for (const ErrorTopic& topic : error_topics()) {
      for (const KnownError& error : topic.errors) {
        for (const std::string_view message : error.messages)
          add_uses(message, occurrences_.size());
        for (const int xid : error.xids) errors_by_xid_[xid] = occurrences_.size();
        errors_by_id_[error.id] = occurrences_.size();
        occurrences_.emplace_back().error = &error;
      }
    }
    std::vector<std::string_view> phrases;
    for (const PhraseUse& use : uses_) phrases.push_back(use.phrase);
    return phrases;
  }

  void add_uses(std::string_view message, std::size_t error) {
    const std::size_t gap = message.find(" ... ");
    if (gap == std::string_view::npos) return uses_.push_back({message, Kind::message, error});
    uses_.push_back({message.substr(0, gap), Kind::first_half, error});
    uses_.push_back({message.substr(gap), Kind::second_half, error});
  }

  /// `line_start` counts the letters before the current line.
  void take(const PhraseMatcher::Match& match, std::uint64_t line_start) {
    PhraseUse& use = uses_[match.phrase];
    std::uint64_t start = match.start;
    if (use.kind == Kind::second_half) {
      // Text between the halves must be on one line, since the next may be another rank's.
      const PhraseMatcher::Match& first = uses_[match.phrase - 1].last;
      const std::uint64_t its_line = match.start < line_start ? previous_start_ : line_start;
      if (first.end == 0 || (first.end != match.start && first.end <= its_line)) return;
      start = first.start;
    }
    const bool wrapped = start < line_start;
    Line& line = wrapped ? previous_ : current_;
    const std::size_t column = match.column + (wrapped ? previous_.text.size() : 0);
    if (use.kind == Kind::first_half) {
      use.last = match;
    } else if (use.kind == Kind::xid) {
      line.xid = column;
    } else if (use.kind == Kind::nccl_warning) {
      line.nccl_warning = column;
    } else if (use.kind == Kind::traceback) {
      in_traceback_ = true;
    } else {
      line.errors.emplace(use.error, column);
    }
  }

  std::string both_lines() const {
    return previous_.text + (previous_.number == current_.number ? "" : " ") + current_.text;
  }

  /// Counts the previous line's errors, and leaves it empty of them.
  void settle_previous() {
    Line& line = previous_;
    std::optional<int> xid;
    if (line.xid) xid = xid_number(both_lines().substr(*line.xid));
    const auto of_xid = errors_by_xid_.find(xid.value_or(0));
    if (of_xid != errors_by_xid_.end()) line.errors.emplace(of_xid->second, line.xid.value_or(0));
    // These three stand for whatever the table lacks.
    for (const auto& [id, column] : {std::pair("xid", xid ? line.xid : std::nullopt),
                                     {"nccl-warning", line.nccl_warning},
                                     {"exception", line.exception}}) {
      if (column && line.errors.empty()) line.errors.emplace(errors_by_id_.at(id), *column);
    }
    std::set<std::string_view> families;
    for (const auto& [error, column] : line.errors) {
      Occurrence& occurrence = occurrences_[error];
      const std::string_view family = occurrence.error->family;
      if (!family.empty() && !families.insert(family).second) continue;
      if (xid) occurrence.xids.insert(*xid);
      if (occurrence.count++ != 0) continue;
      occurrence.line = line.number;
      occurrence.column = column;
      occurrence.quote = quote_of(column > line.text.size() ? both_lines() : line.text, column);
    }
    line.errors.clear();
    line.xid = line.nccl_warning = line.exception = std::nullopt;
  }

  // list_phrases() fills these four before the matcher is built.
  std::vector<PhraseUse> uses_;
  std::vector<Occurrence> occurrences_;
  std::map<int, std::size_t> errors_by_xid_;
  std::map<std::string_view, std::size_t> errors_by_id_;
  PhraseMatcher matcher_;
  Line previous_;
  Line current_;
  std::uint64_t previous_start_ = 0;  // The letters before the previous line.
  bool in_traceback_ = false;
};

}  // namespace

ScannedLog scan_log(std::istream& in) {
  // Building its automaton takes longer than reading most logs.
  static const LogScanner unused;
  LogScanner scanner = unused;
  const std::uint64_t lines = read_log_lines(
      in, [&](std::uint64_t number, std::string_view text) { scanner.read(number, text); });
  return {lines, scanner.finish()};
}

}  // namespace dp::detail::diagnosis
