#pragma once

#include "core/engine.hpp"

namespace fusium::reference {

/// Each operation's plain definition in f64: the specification, and the tests' oracle. It shares no logic with the
/// other engines, on purpose.
const Engine& engine();

}  // namespace fusium::reference
