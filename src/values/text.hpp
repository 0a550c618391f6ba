#pragma once

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "dp/options.hpp"

// Helpers for reading what people type and for wording messages. None depends on the locale.

namespace dp::detail {

inline bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline void replace_everywhere(std::string& text, std::string_view from, std::string_view to) {
  std::string result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = text.find(from, done)) != std::string::npos;) {
    result.append(text, done, at - done).append(to);
    done = at + from.size();
  }
  if (done != 0) text = result.append(text, done);
}

/// Returns false unless all of `text` is a number that fits `value`.
template <class Number>
bool read_number(std::string_view text, Number& value, int base = 10) {
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return result.ec == std::errc() && result.ptr == text.data() + text.size();
}

template <class Items>
std::string joined(const Items& items, std::string_view between = ", ") {
  std::string text;
  for (const auto& item : items) text.append(between).append(item);
  return text.erase(0, between.size());
}

/// Joins the items, and ends in "and 5 more" if there are over `most`.
inline std::string some_of(std::vector<std::string> items, std::size_t most = 8) {
  if (items.size() <= most) return joined(items);
  const std::size_t rest = items.size() - most;
  items.resize(most);
  return joined(items) + " and " + std::to_string(rest) + " more";
}

/// "1 GPU", "2 GPUs".
inline std::string counted(std::size_t count, std::string_view noun) {
  return std::to_string(count) + " " + std::string(noun) + (count == 1 ? "" : "s");
}

inline std::string decimal(double value, int places) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(places) << value;
  return text.str();
}

/// "64 MiB", "1.5 GiB".
inline std::string bytes_text(std::uint64_t bytes, int least_places = 0) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  std::size_t power = 0;
  std::uint64_t unit = 1024;
  for (; bytes / unit >= 1024; unit *= 1024) ++power;
  const double value = static_cast<double>(bytes) / static_cast<double>(unit);
  return decimal(value, bytes % unit == 0 ? least_places : 1) + " " + "KMGTPE"[power] + "iB";
}

/// "30 s", "0.2 s".
inline std::string seconds_text(Duration time) {
  const bool whole = time % std::chrono::seconds(1) == Duration::zero();
  return decimal(std::chrono::duration<double>(time).count(), whole ? 0 : 1) + " s";
}

/// "0-1", with the lower number first.
inline std::string pair_text(Device a, Device b) {
  return std::to_string(std::min(a, b).ordinal()) + "-" + std::to_string(std::max(a, b).ordinal());
}

/// "GPU 2", "GPUs 0,1".
inline std::string gpus_text(const std::vector<Device>& devices) {
  std::vector<std::string> numbers;
  numbers.reserve(devices.size());
  for (const Device device : devices) numbers.push_back(std::to_string(device.ordinal()));
  return (devices.size() == 1 ? "GPU " : "GPUs ") + joined(numbers, ",");
}

/// An error's message without the call that it starts with.
inline std::string without_call(std::string_view message) {
  const std::size_t colon = message.find(": ");
  const bool has_call = starts_with(message, "dp::") && colon != std::string_view::npos;
  return std::string(message.substr(has_call ? colon + 2 : 0));
}

/// Breaks text into lines of up to 100 columns, without control characters. The first starts with
/// `head`, and the others start `indent` columns beyond its end.
inline std::string wrapped(const std::string& head, const std::string& text,
                           std::size_t indent = 0) {
  constexpr std::size_t width = 100;
  std::string plain = text;
  std::replace_if(
      plain.begin(), plain.end(), [](unsigned char c) { return c < ' ' || c == 127; }, ' ');
  std::string out;
  std::string line = head;
  std::istringstream words(plain);
  for (std::string word; words >> word;) {
    if (line.size() > head.size() && line.size() + 1 + word.size() > width) {
      out += line + '\n';
      line.assign(head.size() + indent, ' ');
    } else if (line.size() > head.size()) {
      line += ' ';
    }
    line += word;
  }
  return out + line + '\n';
}

}  // namespace dp::detail
