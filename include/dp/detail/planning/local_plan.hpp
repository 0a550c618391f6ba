#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "dp/detail/planning/launch_plan.hpp"

// The launches that work on one rank's own tensors.

namespace dp::detail {

/// What a LocalStep takes beside its rows: memory that the GPU uses when the step runs, or bits.
struct Operand {
  const void* address = nullptr;
  std::uint64_t bits = 0;
};

/// How many sums LocalStep::squares may add to.
inline constexpr std::uint64_t square_sums =
    std::uint64_t{LaunchLimits::most_blocks} * protocol::most_local_warps;

/// Appends the launches of a step. With a `divisor`, LocalStep::scale divides by that instead.
inline void add_local(LaunchPlan& plan, protocol::LocalStep step, const std::vector<Row>& rows,
                      Operand operand = {}, int divisor = 0) {
  constexpr std::uint64_t vectors_per_block = 4096;
  for (auto row = rows.begin(); row != rows.end();) {
    auto& [call, segments] = plan.parts.emplace_back().launch;
    call.kernel = protocol::Kernel::local;
    call.local_step = step;
    call.dtype = row->dtype;
    call.element_bytes = static_cast<std::uint8_t>(size_of(row->dtype));
    call.reduction = divisor != 0 ? Reduction::mean : Reduction::product;
    call.divisor = static_cast<std::uint16_t>(divisor);
    for (; row != rows.end() && row->dtype == call.dtype &&
           call.segment_count < protocol::most_segments - 1 && call.vectors <= UINT32_MAX;
         ++row) {
      segments.at(call.segment_count++) = {reinterpret_cast<std::uintptr_t>(row->input),
                                           reinterpret_cast<std::uintptr_t>(row->output),
                                           row->bytes(),
                                           0,
                                           static_cast<std::uint32_t>(call.vectors),
                                           0,
                                           0};
      call.vectors += protocol::vectors_in(row->bytes());
    }
    segments.at(call.segment_count++) = {reinterpret_cast<std::uintptr_t>(operand.address),
                                         0,
                                         call.element_bytes,
                                         operand.bits,
                                         0,
                                         0,
                                         0};
    call.blocks = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(
        divide_up(call.vectors, vectors_per_block), 1, LaunchLimits::most_blocks));
  }
}

}  // namespace dp::detail
