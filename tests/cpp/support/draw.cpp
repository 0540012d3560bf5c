#include "support/draw.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace fusium::test {

i64 Dice::length(i64 most) {
  const i64 any = between(1, greater(most, 1));
  const i64 near_tile = round_up(any, pick({16, 64, 128})) + between(-1, 1);
  const i64 small = 1 + any % 8;
  const i64 chosen = pick({any, any, near_tile, near_tile, small});
  return chosen <= most ? chosen : any;
}

std::vector<int> Dice::permutation(int count) {
  std::vector<int> order = row_major(count);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[between(0, i)]);
  return order;
}

Order row_major(int rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Draw::Draw(u64 kind_seed, u64 size_seed, const Device& device)
    : kind(2 * kind_seed), size(2 * size_seed + 1), tidy(kind.percent(60)), device(device) {}

TensorDesc Draw::laid_out(DType dtype, const Dims& shape, Order usual, Use use) {
  const int rank = shape.size();
  const bool nibbles = bits_of(dtype) == 4;
  const bool awkward = !tidy && kind.percent(60);
  const bool padded = kind.percent(25);
  if (awkward && kind.percent(40) && !nibbles) usual = kind.permutation(rank);
  const i64 vector = 128 / bits_of(dtype);

  TensorDesc desc(dtype, shape, shape, awkward ? lesser(size_of(dtype) << kind.between(0, 2), std::size_t{16}) : 16);
  i64 stride = awkward && kind.percent(20) && !nibbles ? kind.between(2, 3) : 1;
  for (int i = rank - 1; i >= 0; --i) {
    const int d = usual[i];
    const bool repeats = awkward && kind.percent(10) && use == Use::read && !(nibbles && i == rank - 1);
    desc.strides[d] = repeats ? 0 : stride;
    if (!repeats) stride *= greater(shape[d], 1);
    if (awkward) stride += kind.pick({0, 0, 1, 2, 3});
    if (padded && i == rank - 1) stride = round_up(stride + 1, vector);
    if (nibbles) stride = round_up(stride, 2);
    if (shape[d] == 1 && !nibbles && size.percent(30)) desc.strides[d] = size.pick({0, 1, 7, 1 << 20});
  }
  return desc;
}

Tensor Draw::normal(const std::string& name, const TensorDesc& desc, double deviation) {
  const Tensor tensor = trial.read(name, desc);
  trial.inputs.back().second.fill_normal(static_cast<unsigned>(size.between(0, 1 << 30)), deviation);
  return tensor;
}

DType Draw::beside(DType dtype) {
  return dtype != DType::f64 && kind.percent(15) ? kind.pick({DType::f32, DType::f32, DType::f16, DType::bf16}) : dtype;
}

Trial draw_trial(u64 seed, u64 trials_of_a_kind, const Device& device) {
  // These shares give each GPU kernel at least one trial in twenty.
  constexpr std::array kTurns{
      draw_linear,        draw_conv,          draw_prefill,         draw_sdpa_backward, draw_conv_backward,
      draw_decode,        draw_quantize,      draw_depthwise,       draw_shared_bias,   draw_merge,
      draw_long_prefill,  draw_f32_backward,  draw_linear_backward, draw_conv,          draw_store,
      draw_elementwise,   draw_mask_gradient, draw_conv_backward,   draw_prefill,       draw_decode,
      draw_quantize,      draw_depthwise,     draw_shared_bias,     draw_long_prefill,  draw_merge,
      draw_long_gradient, draw_f32_backward,  draw_large_filter,    draw_large_filter,  draw_quantize,
      draw_large_filter,  draw_long_prefill,  draw_decode};
  static_assert(kTurns.size() == kTrialTurns);
  const u64 kind = seed / trials_of_a_kind;
  Draw draw(kind, seed, device);
  kTurns[kind % kTurns.size()](draw);
  return std::move(draw.trial);
}

}  // namespace fusium::test
