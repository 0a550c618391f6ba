#include "diagnosis/phrases.hpp"

#include <algorithm>
#include <iomanip>
#include <locale>
#include <sstream>

namespace dp::detail::diagnosis {

std::string joined(const std::vector<std::string>& items, std::string_view between) {
  std::string text;
  for (const std::string& item : items) text.append(&item == items.data() ? "" : between) += item;
  return text;
}

std::string some_of(std::vector<std::string> items, std::size_t most) {
  if (items.size() <= most) return joined(items);
  const std::size_t rest = items.size() - most;
  items.resize(most);
  return joined(items) + " and " + std::to_string(rest) + " more";
}

std::string counted(std::size_t count, std::string_view noun) {
  return std::to_string(count) + " " + std::string(noun) + (count == 1 ? "" : "s");
}

std::string decimal(double value, int places) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(places) << value;
  return text.str();
}

std::string bytes_text(std::uint64_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  std::size_t power = 0;
  std::uint64_t unit = 1024;
  for (; bytes / unit >= 1024; unit *= 1024) ++power;
  const double value = static_cast<double>(bytes) / static_cast<double>(unit);
  return decimal(value, bytes % unit == 0 ? 0 : 1) + " " + "KMGTPE"[power] + "iB";
}

std::string seconds_text(Duration time) {
  const bool whole = time % std::chrono::seconds(1) == Duration::zero();
  return decimal(std::chrono::duration<double>(time).count(), whole ? 0 : 1) + " s";
}

std::string pair_text(Device a, Device b) {
  return std::to_string(std::min(a, b).ordinal()) + "-" + std::to_string(std::max(a, b).ordinal());
}

std::string gpus_text(const std::vector<Device>& devices) {
  std::vector<std::string> numbers;
  numbers.reserve(devices.size());
  for (const Device device : devices) numbers.push_back(std::to_string(device.ordinal()));
  return (devices.size() == 1 ? "GPU " : "GPUs ") + joined(numbers, ",");
}

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

std::string without_call(std::string_view message) {
  const std::size_t colon = message.find(": ");
  const bool has_call = message.substr(0, 4) == "dp::" && colon != std::string_view::npos;
  return std::string(message.substr(has_call ? colon + 2 : 0));
}

std::string wrapped(const std::string& head, const std::string& text) {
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
      line.assign(head.size(), ' ');
    }
    line += (line.size() > head.size() ? " " : "") + word;
  }
  return out + line + '\n';
}

}  // namespace dp::detail::diagnosis
