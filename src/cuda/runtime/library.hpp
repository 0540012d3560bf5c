// Shared libraries that are opened at run time, so that one build serves machines with and without them.
#pragma once

#include <dlfcn.h>

#include "core/fail.hpp"

namespace fusium::cuda {

template <class Function>
Function* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail(ErrorCode::device, "CUDA is too old: {} is missing; expected 12.3 or later", name);
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace fusium::cuda

#define FUSIUM_STRING(text) #text
/// Declares a member that points to `function` in the member `library`. The name is expanded first, since cuda.h
/// renames functions to their current versions.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FUSIUM_IMPORT(function) \
  decltype(&::function) function = ::fusium::cuda::find_symbol<decltype(::function)>(library, FUSIUM_STRING(function))
// NOLINTEND(bugprone-macro-parentheses)
