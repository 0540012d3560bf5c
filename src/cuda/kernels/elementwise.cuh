// A chain of post-ops on its own, or a copy.
#pragma once

#include "cuda/kernels/chain.cuh"
#include "cuda/kernels/elementwise_config.hpp"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

template <class T, Access kLoad, class Out, Access kStore, class Post>
struct Elementwise {
  using Params = ElementwiseParams<typename Post::Params>;
  static constexpr int kMaxThreads = kElementwiseThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kRun = kElementwiseRun;

  /// A thread's elements are neighbours if the output takes vectors, and otherwise neighbouring threads' are.
  template <bool kWhole>
  struct Site {
    Pixel row;
    i64 first;
    int step;
    int count;

    template <class Element>
    FUSIUM_DEVICE Element* start_in(const TensorRef& tensor) const {
      return static_cast<Element*>(tensor.data) + tensor.offset_of(row) + first * tensor.strides[4];
    }

    template <class Element, Access kAccess>
    FUSIUM_DEVICE void load(const TensorRef& tensor, Accumulator<Out> (&values)[kRun]) const {
      if constexpr (kWhole && kAccess == Access::vectors) {
        load_run<kRun, kRun>(start_in<Element>(tensor), 1, kRun, values);
      } else {
        load_run<kRun, 1>(start_in<Element>(tensor), step * tensor.strides[4], count, values);
      }
    }

    template <class Element, Access kAccess>
    FUSIUM_DEVICE void write(const TensorRef& tensor, const Accumulator<Out> (&values)[kRun]) const {
      constexpr int kVector = kWhole && kAccess == Access::vectors ? kRun : 1;
      store_run<kRun, kVector>(start_in<Element>(tensor), step * tensor.strides[4], count, values);
    }
  };

  static FUSIUM_DEVICE void run(const Params& p) {
    const ElementwiseGeometry& g = p.geometry;
    const int lanes = 1 << g.lanes_log2;
    const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
    int block = static_cast<int>(blockIdx.x);
    const i64 start = i64{g.blocks_in_row.take(block)} * lanes * kRun;
    int row = block * (kMaxThreads >> g.lanes_log2) + static_cast<int>(threadIdx.x >> g.lanes_log2);

    Site<false> site;
    site.first = start + lane * (kStore == Access::vectors ? kRun : 1);
    site.step = kStore == Access::vectors ? 1 : lanes;
    site.count = static_cast<int>(
        lesser((g.length - site.first + site.step - 1) >> (kStore == Access::vectors ? 0 : g.lanes_log2), kRun));
    wait_for_previous_kernel();
    if (row >= g.rows || site.count <= 0) return;
    for (int d = 3; d > 0; --d) site.row.at[d] = g.sizes[d - 1].take(row);
    site.row.at[0] = row;

    // With no branch between them, a thread's loads are all in flight at once.
    if (kStore == Access::vectors && site.count == kRun) {
      process(p, Site<kStore == Access::vectors>{site.row, site.first, 1, kRun});
    } else {
      process(p, site);
    }
  }

  template <bool kWhole>
  static FUSIUM_DEVICE void process(const Params& p, const Site<kWhole>& site) {
    Accumulator<Out> values[kRun];
    site.template load<T, kLoad>(p.geometry.x, values);
    Post::template apply<Out>(values, p.chain, site);
    site.template write<Out, kStore>(p.geometry.y, values);
  }
};

}  // namespace fusium::cuda
