#pragma once

#include <dlfcn.h>

namespace dp::detail::gpu {

/// Points `function` at a symbol of a loaded library. False, and null, if there is none.
template <class Function>
bool find_symbol(void* library, const char* name, Function*& function) noexcept {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace dp::detail::gpu
