// What the examples share: their flags, and moving numbers to and from a device.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fusium/fusium.hpp>
#include <iterator>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

template <class T>
using Choices = std::vector<std::pair<std::string, T>>;

/// The choices that `name` stands for: itself, or all that begin with it and a colon.
template <class T>
Choices<T> select(const Choices<T>& choices, const std::string& flag, const std::string& name) {
  Choices<T> selected;
  std::string known;
  for (const auto& choice : choices) {
    if (choice.first == name || choice.first.starts_with(name + ":")) selected.push_back(choice);
    known += (known.empty() ? "" : ", ") + choice.first;
  }
  if (selected.empty()) throw std::invalid_argument(flag + " is '" + name + "'; expected one of " + known);
  return selected;
}

/// By default an example runs in every type and layout on every device.
struct Flags {
  Choices<fusium::DType> dtypes{
      {"f32", fusium::DType::f32}, {"f16", fusium::DType::f16}, {"bf16", fusium::DType::bf16}};
  Choices<fusium::Layout> layouts;
  Choices<fusium::Device> devices;
  std::string engine;
  bool verify = false;

  Flags(const std::vector<std::string>& words, Choices<fusium::Layout> all_layouts) : layouts(std::move(all_layouts)) {
    for (const fusium::Device& device : fusium::devices()) devices.emplace_back(device.name(), device);
    for (auto word = words.begin(); word != words.end(); ++word) {
      const std::string& flag = *word;
      const auto value = [&] {
        if (++word == words.end()) throw std::invalid_argument(flag + " needs a value");
        return *word == "fp32" ? "f32" : *word == "fp16" ? "f16" : *word;
      };
      if (flag == "--dtype") {
        dtypes = select(dtypes, flag, value());
      } else if (flag == "--layout") {
        layouts = select(layouts, flag, value());
      } else if (flag == "--device") {
        devices = select(devices, flag, value());
      } else if (flag == "--engine") {
        engine = value();
      } else if (flag == "--verify-cpu") {
        verify = true;
      } else {
        throw std::invalid_argument("unknown flag '" + flag +
                                    "'; expected --dtype, --layout, --device, --engine or --verify-cpu");
      }
    }
  }
};

/// Fills a dense tensor with numbers drawn evenly from [low, high]: the same ones for the same seed on every device.
inline void fill_random(fusium::Buffer& buffer, const fusium::TensorDesc& desc, unsigned seed, float low, float high) {
  std::mt19937 generator(seed);
  std::vector<float> values(desc.elements());
  for (float& value : values) value = std::uniform_real_distribution<float>(low, high)(generator);
  std::vector<std::byte> bytes(desc.bytes());
  fusium::convert(values.data(), fusium::DType::f32, bytes.data(), desc.dtype, values.size());
  buffer.copy_from_host(bytes.data(), bytes.size());
}

inline fusium::Buffer random_buffer(const fusium::Device& device, const fusium::TensorDesc& desc, unsigned seed,
                                    float low = 0, float high = 1) {
  fusium::Buffer buffer(device, desc.bytes());
  fill_random(buffer, desc, seed, low, high);
  return buffer;
}

/// A dense tensor's elements, in the order of memory.
inline std::vector<float> read(const fusium::Buffer& buffer, const fusium::TensorDesc& desc) {
  std::vector<std::byte> bytes(desc.bytes());
  buffer.copy_to_host(bytes.data(), bytes.size());
  std::vector<float> values(desc.elements());
  fusium::convert(bytes.data(), desc.dtype, values.data(), fusium::DType::f32, values.size());
  return values;
}

struct Result {
  std::string engine;
  double microseconds = 0;
  std::vector<float> values;
};

/// Each step's engine, in order.
inline std::string engines_of(const fusium::Plan& plan) {
  std::string names;
  for (const fusium::StepInfo& step : plan.steps()) names += (names.empty() ? "" : " + ") + std::string(step.engine);
  return names;
}

/// The mean time of `execute` after a first call. The slow reference is called just once.
template <class Execute>
double time_calls(const fusium::Plan& plan, Execute execute) {
  const int calls = plan.steps().front().engine == "reference" ? 1 : 20;
  if (calls > 1) execute();
  plan.device().synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) execute();
  plan.device().synchronize();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls;
}

inline bool matches(const std::vector<float>& values, const std::vector<float>& expected, fusium::DType dtype) {
  const float tolerance = dtype == fusium::DType::f32 ? 2e-4F : dtype == fusium::DType::f16 ? 5e-3F : 1e-2F;
  return std::ranges::equal(values, expected,
                            [&](float a, float b) { return std::abs(a - b) <= tolerance * (1 + std::abs(b)); });
}

using Run = Result(fusium::DType, fusium::Layout, const fusium::Device&, const std::string& engine);

/// Runs and reports one combination. Returns false on a mismatch.
inline bool report(Run run, const Flags& flags, fusium::DType dtype, fusium::Layout layout,
                   const fusium::Device& device) {
  Result result;
  try {
    result = run(dtype, layout, device, flags.engine);
  } catch (const fusium::Error& error) {
    if (error.code() != fusium::ErrorCode::unsupported) throw;
    std::printf("skipped: %s\n", error.what());
    return true;
  }
  const bool good =
      !flags.verify || matches(result.values, run(dtype, layout, fusium::Device::cpu(), "reference").values, dtype);
  std::printf("engine %s, %.1f us%s\n ", result.engine.c_str(), result.microseconds,
              !flags.verify ? ""
              : good        ? ", verified"
                            : ", MISMATCH");
  for (int i = 0; i < 10; ++i) std::printf(" %.4f", result.values[i]);
  std::printf("\n");
  return good;
}

struct Example {
  const char* title;
  Run* run;
  Choices<fusium::Layout> layouts;
};

/// The exit status is 1 after a mismatch and 2 after an error.
inline int run_all(const std::vector<Example>& examples, int argc, char** argv) try {
  Choices<fusium::Layout> layouts;
  for (const Example& example : examples)
    std::ranges::copy_if(example.layouts, std::back_inserter(layouts),
                         [&](const auto& l) { return std::ranges::count(layouts, l) == 0; });
  const Flags flags({argv + 1, argv + argc}, layouts);
  bool good = true;
  for (const auto& [device_name, device] : flags.devices) {
    for (const Example& example : examples) {
      std::printf("%s on %s (%s)\n", example.title, device_name.c_str(), device.description().c_str());
      for (const auto& [dtype_name, dtype] : flags.dtypes) {
        for (const auto& layout : example.layouts) {
          if (std::ranges::count(flags.layouts, layout) == 0) continue;
          std::printf("%s %s: ", dtype_name.c_str(), layout.first.c_str());
          good &= report(example.run, flags, dtype, layout.second, device);
        }
      }
    }
  }
  return good ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}

}  // namespace example
