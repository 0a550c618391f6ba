#include <algorithm>
#include <array>

#include "dp/sim/fault.hpp"
#include "values/text.hpp"

namespace dp::sim {
namespace {

using detail::lower_case;
using detail::trimmed;

constexpr std::array<std::string_view, 31> fault_names{
    "nccl-missing",   "nccl-init",     "nccl-init-hang", "nccl-op",    "nccl-hang",
    "nccl-async",     "nccl-corrupt",  "peer-711",       "peer-205",   "peer-217",
    "peer-corrupt",   "peer-hang",     "peer-slow",      "peer-error", "slots-taken",
    "no-pinned",      "oom",           "device-lost",    "sticky",     "no-device",
    "small-shm",      "nccl-mismatch", "forked",         "power-cut",  "nccl-sticky",
    "nccl-wrong-sum", "host-corrupt",  "nccl-network",   "host-slow",  "gpu-busy",
    "copy-corrupt"};
static_assert(fault_names.size() == static_cast<std::size_t>(FaultKind::copy_corrupt) + 1);

constexpr std::string_view wrong_page_name = "peer-wrong-page";

[[noreturn]] void refuse_fault(std::string_view item, const std::string& problem) {
  throw InvalidArgument("dp::sim::parse_faults", "text",
                        "has \"" + std::string(item) + "\", " + problem);
}

/// Cuts `text` at its first `mark` and gives what followed.
std::optional<std::string_view> cut_at(std::string_view& text, char mark) {
  const std::size_t at = text.find(mark);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = text.substr(at + 1);
  text = text.substr(0, at);
  return rest;
}

template <class Number>
Number fault_number(std::string_view item, std::string_view text, Number least) {
  const std::string digits = lower_case(trimmed(text));
  Number value = 0;
  if (!detail::read_number(digits, value) || value < least) {
    refuse_fault(item, "where \"" + digits + "\" should be a number from " + std::to_string(least) +
                           "; the form is NAME[:A[-B]][@N]");
  }
  return value;
}

Fault parse_fault(std::string_view item) {
  Fault fault;
  std::string_view name = item;
  const auto operation = cut_at(name, '@');
  auto place = cut_at(name, ':');
  const std::string bare = lower_case(trimmed(name));
  const auto* found = std::find(fault_names.begin(), fault_names.end(), bare);
  if (found != fault_names.end()) {
    fault.kind = static_cast<FaultKind>(found - fault_names.begin());
  } else if (bare == wrong_page_name) {
    fault.kind = FaultKind::peer_corrupt;
    fault.corruption = Corruption::wrong_page;
  } else {
    refuse_fault(item, "which is none of " + detail::joined(fault_names) + ", " +
                           std::string(wrong_page_name));
  }
  if (operation) fault.from_operation = fault_number<std::uint64_t>(item, *operation, 1);
  if (place) {
    if (const auto other = cut_at(*place, '-')) fault.b = fault_number(item, *other, 0);
    fault.a = fault_number(item, *place, 0);
    if (fault.a == fault.b) refuse_fault(item, "but a link joins two different GPUs");
  }
  return fault;
}

}  // namespace

std::vector<FaultKind> fault_kinds() {
  std::vector<FaultKind> kinds(fault_names.size());
  for (std::size_t i = 0; i < kinds.size(); ++i) kinds[i] = static_cast<FaultKind>(i);
  return kinds;
}

std::string_view to_string(FaultKind kind) {
  return fault_names.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Fault& fault) {
  const bool wrong_page =
      fault.kind == FaultKind::peer_corrupt && fault.corruption == Corruption::wrong_page;
  std::string text(wrong_page ? wrong_page_name : to_string(fault.kind));
  if (fault.a) text += ":" + std::to_string(*fault.a);
  if (fault.b) text += "-" + std::to_string(*fault.b);
  if (fault.from_operation != 0) text += "@" + std::to_string(fault.from_operation);
  return text;
}

std::vector<Fault> parse_faults(std::string_view text) {
  std::vector<Fault> faults;
  for (std::optional<std::string_view> rest = text; rest;) {
    std::string_view item = *rest;
    rest = cut_at(item, ',');
    if (!trimmed(item).empty()) faults.push_back(parse_fault(item));
  }
  return faults;
}

}  // namespace dp::sim
