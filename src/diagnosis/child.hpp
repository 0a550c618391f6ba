#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "dp/options.hpp"

namespace dp::detail::diagnosis {

struct ChildEnd {
  enum class Kind { exited, not_started, silent, died };

  Kind kind = Kind::exited;
  std::string what;  ///< For all but a clean exit: "was ended by signal 11".
};

/// Runs a program and hands each line of its output, standard error included, to `hear`. If `hear`
/// has not returned true for `patience`, the program is killed; this returns even if it will not
/// die. A name without a slash is looked for beside this program, and then on PATH.
ChildEnd run_child(std::vector<std::string> command, Duration patience,
                   const std::function<bool(std::string_view)>& hear);

}  // namespace dp::detail::diagnosis
