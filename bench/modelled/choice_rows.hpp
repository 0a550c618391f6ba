#pragma once

#include "table.hpp"

namespace dp::bench {

/// Rows that set the default options beside the best forced transport, on machines with one slow
/// link or with kernels that reach the host slowly.
void add_choice_rows(Table& table);

}  // namespace dp::bench
