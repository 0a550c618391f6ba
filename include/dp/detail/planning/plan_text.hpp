#pragma once

#include <array>
#include <string>
#include <variant>

#include "dp/detail/planning/plan.hpp"

namespace dp::detail {

inline std::string rank_text(int rank) { return rank == host_rank ? "host" : std::to_string(rank); }

inline std::string stream_text(const PlanStream& stream) {
  constexpr std::array names{"cpu", "kernels", "checks", "nccl", "up", "down", "link"};
  std::string text = names.at(static_cast<std::size_t>(stream.kind));
  if (stream.kind != PlanStream::Kind::host) text += " " + rank_text(stream.rank);
  if (stream.kind == PlanStream::Kind::link) text += ">" + rank_text(stream.peer);
  return text;
}

/// The route, then a line per step: "7 [link 0>1] copy 4096 B after 3".
inline std::string plan_text(const Plan& plan) {
  constexpr std::array actions{"copy",    "move",  "reduce",  "nccl",
                               "project", "fetch", "collect", "gate"};
  static_assert(actions.size() == std::variant_size_v<decltype(Step::action)>);
  std::string text = "route: " + plan.route + "\n";
  for (std::size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const auto* move = std::get_if<MoveStep>(&step.action);
    const bool only_reads = move != nullptr && !move->moves.front().copies();
    const char* action = only_reads ? "checksum" : actions.at(step.action.index());
    if (plan.by_kernels && std::holds_alternative<NcclStep>(step.action)) action = "collective";
    text += std::to_string(i) + " [" + stream_text(plan.streams[step.stream]) + "] " + action +
            " " + std::to_string(step.bytes) + " B";
    if (!step.after.empty()) text += " after";
    for (const int earlier : step.after) text += " " + std::to_string(earlier);
    text += "\n";
  }
  return text;
}

}  // namespace dp::detail
