#pragma once

#include <string>
#include <string_view>

namespace dp::detail::simulation {

/// A typed name in lower case, without the white space around it.
inline std::string folded(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  std::string word(text.substr(first, text.find_last_not_of(blanks) + 1 - first));
  for (char& letter : word) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return word;
}

template <class Names>
std::string listed(const Names& names) {
  std::string text;
  for (const auto& name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

}  // namespace dp::detail::simulation
