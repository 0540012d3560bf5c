#include <fmt/format.h>

#include "support/conv_cases.hpp"

namespace fusium::test {

std::vector<ConvCase> large_conv_cases() {
  using enum Channels;
  const PostCase residual{.op = Op::add};
  const auto depthwise = [](ConvCase c, i64 channels, const PerAxis& padding) {
    c.options = {.padding = padding, .groups = c.in = channels};
    c.out = c.name == "banded_multiplier" ? 2 * channels : channels;
    return c;
  };
  std::vector<ConvCase> cases{
      depthwise({.name = "banded_last", .batch = 21, .size = {37, 45}, .kernel = 9, .post = {residual}}, 72, 4),
      depthwise({.name = "banded_small_maps", .batch = 90, .size = {7, 7}, .kernel = 13, .constant = true}, 200, 6),
      depthwise(
          {.name = "banded_infinite_last", .batch = 30, .size = {28, 28}, .kernel = 9, .values = Values::one_infinite},
          96, 4),
      depthwise({.name = "banded_infinite_first",
                 .size = {20, 44},
                 .kernel = 17,
                 .layout = first,
                 .values = Values::one_infinite},
                3, 8),
      depthwise(
          {.name = "banded_multiplier", .size = {33, 90}, .kernel = 17, .layout = first, .post = {{Op::accumulate}}}, 3,
          {8, 2}),
      depthwise(
          {.name = "banded_line", .batch = 17, .size = {1500}, .kernel = 63, .layout = first, .post = {{Op::silu}}}, 60,
          31),
      depthwise({.name = "banded_volume",
                 .batch = 1,
                 .size = {19, 30, 56},
                 .kernel = 5,
                 .layout = first,
                 .out_layout = last,
                 .f32_output = true},
                16, 2),
      {.name = "mirror_odd_rows", .batch = 9000, .in = 8, .out = 2051, .post = {residual}},
      {.name = "mirror_whole_rows", .batch = 40001, .in = 136, .out = 77, .f32_output = true},
      {.name = "mirror_lines", .batch = 9, .in = 136, .out = 100, .size = {75, 75}, .kernel = 1, .layout = first},
      {.name = "mirror_small_maps",
       .batch = 701,
       .in = 16,
       .out = 128,
       .size = {7, 7},
       .options = {.padding = 1},
       .layout = first},
      {.name = "teams", .batch = 13001, .in = 128, .out = 512, .post = {{Op::gelu}, residual}},
  };
  for (int turn = 0; ConvCase& c : cases) {
    c.dtype = turn++ % 2 == 0 ? DType::bf16 : DType::f16;
    c.name = fmt::format("{}_{}", c.name, to_string(c.dtype));
  }
  return cases;
}

}  // namespace fusium::test
