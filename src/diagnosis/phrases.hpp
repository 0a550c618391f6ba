#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "dp/options.hpp"

namespace dp::detail::diagnosis {

std::string joined(const std::vector<std::string>& items, std::string_view between = ", ");
/// The same, ending in "and 5 more" if there are over `most`.
std::string some_of(std::vector<std::string> items, std::size_t most = 8);
/// "1 GPU", "2 GPUs".
std::string counted(std::size_t count, std::string_view noun);
std::string decimal(double value, int places);
/// "64 MiB", "1.5 GiB".
std::string bytes_text(std::uint64_t bytes);
/// "30 s", "0.2 s".
std::string seconds_text(Duration time);
/// "0-1", lower first.
std::string pair_text(Device a, Device b);
/// "GPU 2", "GPUs 0,1".
std::string gpus_text(const std::vector<Device>& devices);
std::string lower_case(std::string text);
/// An error's message without the call that it starts with.
std::string without_call(std::string_view message);
/// Lines of up to 100 columns that hang under the end of `head`, without control characters.
std::string wrapped(const std::string& head, const std::string& text);

}  // namespace dp::detail::diagnosis
