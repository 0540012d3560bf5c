// Instructions of every supported GPU. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include "core/portable/side_tensor.hpp"

#define FUSIUM_DEVICE __device__ __forceinline__

namespace fusium::cuda {

constexpr u32 kWholeWarp = 0xffffffff;

FUSIUM_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// Tells the compiler that all lanes hold the same value, so that it may use uniform registers and plain branches.
FUSIUM_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

/// For addresses that are seldom needed. Given the plain index, the assembler would compute them ahead
/// of the loop around them, and hold registers all through it.
FUSIUM_DEVICE u32 fresh_thread_index() { return __shfl_sync(kWholeWarp, threadIdx.x, lane_index()); }
FUSIUM_DEVICE u32 fresh_lane_index() { return fresh_thread_index() % 32; }

FUSIUM_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// The start of dynamic shared memory, which is aligned for swizzled tiles.
FUSIUM_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 shared_memory[];
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory));
}

template <class T>
FUSIUM_DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

FUSIUM_DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Lets the next kernel in the stream start its own set-up, and waits until the previous one's writes are visible.
FUSIUM_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FUSIUM_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FUSIUM_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSIUM_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Global memory, kBytes at once and only if `wanted`. Written in C++, such an access may become a branch, or several
// narrow ones.

/// `words` stay as they are unless `wanted`. Fewer than four bytes are extended with zeros.
template <int kBytes>
FUSIUM_DEVICE void load_global(u32* words, const void* source, bool wanted) {
  if constexpr (kBytes == 1) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(int{wanted}));
  } else if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(int{wanted}));
  } else if constexpr (kBytes == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(words[0])
                 : "l"(source), "r"(int{wanted}));
  } else if constexpr (kBytes == 8) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(source), "r"(int{wanted}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(source), "r"(int{wanted}));
    if constexpr (kBytes > 16) load_global<kBytes - 16>(words + 4, static_cast<const u8*>(source) + 16, wanted);
  }
}

template <int kBytes>
FUSIUM_DEVICE void store_global(void* target, const u32* words, bool wanted) {
  if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u16 [%0], %2; }" ::"l"(target), "r"(int{wanted}),
                 "r"(words[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.b32 [%0], %2; }" ::"l"(target), "r"(int{wanted}),
                 "r"(words[0]));
  } else if constexpr (kBytes == 8) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.b32 [%0], {%2, %3}; }" ::"l"(target),
                 "r"(int{wanted}), "r"(words[0]), "r"(words[1]));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5}; }" ::"l"(target),
                 "r"(int{wanted}), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    if constexpr (kBytes > 16) store_global<kBytes - 16>(static_cast<u8*>(target) + 16, words + 4, wanted);
  }
}

template <int kBytes>
FUSIUM_DEVICE void store_shared(u32 target, u32 word, bool wanted) {
  if constexpr (kBytes == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.shared.u16 [%0], %2; }" ::"r"(target), "r"(int{wanted}),
                 "r"(word));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.shared.b32 [%0], %2; }" ::"r"(target), "r"(int{wanted}),
                 "r"(word));
  }
}

FUSIUM_DEVICE void add_to_global(float* target, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(value));
}

/// Says that these 128 bytes will not be read again, so that L2 need not write them back.
FUSIUM_DEVICE void discard_from_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

FUSIUM_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Starts a copy of 16 bytes, of which those past `valid_bytes` are zeros and are not read. kCached is for what this
/// multiprocessor may soon want again.
template <bool kCached = false>
FUSIUM_DEVICE void copy_async(u32 target, const void* source, int valid_bytes) {
  if constexpr (kCached) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid_bytes)
                 : "memory");
  }
}

/// Starts a copy of 4, 8 or 16 bytes, or of as many zeros.
template <int kBytes>
FUSIUM_DEVICE void copy_async_or_zeros(u32 target, const void* source, bool wanted) {
  if constexpr (kBytes == 16) {
    copy_async(target, source, wanted ? 16 : 0);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source), "r"(wanted ? kBytes : 0),
                 "n"(kBytes)
                 : "memory");
  }
}

FUSIUM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for this thread's groups of copies, all but the newest kPending.
template <int kPending>
FUSIUM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Loads four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed = false>
FUSIUM_DEVICE void load_matrices(u32* r, u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  }
}

}  // namespace fusium::cuda
