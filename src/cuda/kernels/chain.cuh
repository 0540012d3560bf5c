// A chain of post-ops, as a type.
#pragma once

#include "cuda/kernels/chain_params.hpp"
#include "cuda/kernels/number.cuh"

namespace fusium::cuda {

template <PostKind kKind, PostForm kForm = PostForm::value>
struct Unary {
  static constexpr bool kStreams = false;
  static constexpr bool kPerChannel = false;

  template <class Out, int kCount, class Site>
  static FUSIUM_DEVICE void apply(Accumulator<Out> (&x)[kCount], const StepParams& p, const Site&) {
    using V = math::Number<Out>;
    const V a = V::kWide ? V(p.wide[0]) : V(p.narrow[0]);
    const V b = V::kWide ? V(p.wide[1]) : V(p.narrow[1]);
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = math::unary_step<kKind, kForm>(V(x[i]), a, b).value;
  }
};

template <PostKind kKind, class T, Access kAccess, bool kReversed, PostForm kForm = PostForm::value>
struct Binary {
  static constexpr bool kPerChannel = kAccess == Access::channel || kAccess == Access::channel_pairs;
  /// Whether the operand comes straight from memory, and may be too large to be in a cache.
  static constexpr bool kStreams = !kPerChannel && !is_slab(kAccess);
  using Element = T;

  template <class Out, int kCount, class Site>
  static FUSIUM_DEVICE void apply(Accumulator<Out> (&x)[kCount], const StepParams& p, const Site& site) {
    using V = math::Number<Out>;
    Accumulator<Out> other[kCount];
    site.template load<T, kAccess>(p.other, other);
    const V alpha = V::kWide ? V(p.wide[0]) : V(p.narrow[0]);
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V scaled = alpha * V(other[i]);
      x[i] = math::binary_step<kKind, kForm>(kReversed ? scaled : V(x[i]), kReversed ? V(x[i]) : scaled).value;
    }
  }
};

/// Writes the values as they are at this point.
template <class T, Access kAccess>
struct Keep {
  static constexpr bool kStreams = false;
  static constexpr bool kPerChannel = false;

  template <class Out, int kCount, class Site>
  static FUSIUM_DEVICE void apply(Accumulator<Out> (&x)[kCount], const StepParams& p, const Site& site) {
    site.template write<T, kAccess>(p.other, x);
  }
};

template <class Step>
constexpr bool kKeepsF32 = false;
template <Access kAccess>
constexpr bool kKeepsF32<Keep<f32, kAccess>> = true;

template <class... Steps>
struct Chain {
  static constexpr int kSteps = sizeof...(Steps);
  using Params = ChainParams<kSteps>;

  /// Applies the steps to values that are on their way to an Out. The `site` knows which elements they are: its
  /// load<T, Access>(tensor, values) reads the same ones of an operand, and its write<T, Access> writes them.
  template <class Out, int kCount, class Site>
  static FUSIUM_DEVICE void apply([[maybe_unused]] Accumulator<Out> (&x)[kCount], [[maybe_unused]] const Params& p,
                                  [[maybe_unused]] const Site& site) {
    [[maybe_unused]] int step = 0;
    if constexpr ((kKeepsF32<Steps> || ...)) {
      (Steps::template apply<f32>(x, p.steps[step++], site), ...);  // A narrower Out would allow rougher functions.
    } else {
      (Steps::template apply<Out>(x, p.steps[step++], site), ...);
    }
  }

  /// Calls body(tensor, bytes in an element) for each operand that is per channel or, if not, streams from memory.
  template <bool kPerChannel, class Body>
  static FUSIUM_DEVICE void for_each_operand([[maybe_unused]] const Params& p, [[maybe_unused]] Body body) {
    [[maybe_unused]] int step = 0;
    (visit<Steps, kPerChannel>(p.steps[step++], body), ...);
  }

 private:
  template <class Step, bool kPerChannel, class Body>
  static FUSIUM_DEVICE void visit([[maybe_unused]] const StepParams& p, [[maybe_unused]] Body body) {
    if constexpr (kPerChannel ? Step::kPerChannel : Step::kStreams)
      body(p.other, static_cast<int>(sizeof(typename Step::Element)));
  }
};

}  // namespace fusium::cuda
