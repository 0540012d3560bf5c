#pragma once
#include <cstdlib>
#include <cstring>
#include <string>
// TEMPORARY: overrides for tuning runs.
inline int knob(const char* name, int value) {
  const char* all = std::getenv("TUNE");
  if (!all) return value;
  const std::string text = std::string(",") + all;
  const auto at = text.find(std::string(",") + name + "=");
  return at == std::string::npos ? value : std::atoi(text.c_str() + at + std::strlen(name) + 2);
}
