// Hopper's instructions: memory barriers, the copy engine (TMA), and warpgroup products (wgmma).
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

/// True in one lane of the warp.
FUSIUM_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
FUSIUM_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FUSIUM_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

FUSIUM_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
FUSIUM_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Where the same shared memory of another block in the cluster is.
FUSIUM_DEVICE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Starts storing four floats, or an int, in another block. The bytes count on the barrier `done` there.
FUSIUM_DEVICE void store_remote(u32 target, const float* values, u32 done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(target),
      "r"(done), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

FUSIUM_DEVICE void store_remote(u32 target, int value, u32 done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %2, [%1];" ::"r"(target),
               "r"(done), "r"(value)
               : "memory");
}

/// A barrier in shared memory. A phase ends when its arrivals and the bytes that they announced are all in.
struct Barrier {
  u32 address;

  FUSIUM_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  FUSIUM_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  /// One lane of the warp arrives. The selection keeps the address in an ordinary register: on the H100, an arrival
  /// after wgmma faults about once in 100 ms if the assembler takes part of its address from a high uniform one.
  FUSIUM_DEVICE void arrive_by_one() const {
    asm volatile(
        "{ .reg .pred p; .reg .b32 a; elect.sync _|p, 0xffffffff; selp.b32 a, %0, 0, p; @p "
        "mbarrier.arrive.shared::cta.b64 _, [a]; }" ::"r"(address)
        : "memory");
  }
  /// Arrives at the same barrier of another block in the cluster.
  FUSIUM_DEVICE void arrive_in(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }
  FUSIUM_DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  FUSIUM_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Waits for the phase of this parity to end. A new barrier counts as having ended one of parity 1.
  FUSIUM_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Comes after Barrier::init, and before the block or cluster synchronizes.
FUSIUM_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

template <int kCluster>
FUSIUM_DEVICE void synchronize_cluster() {
  __syncwarp();
  if constexpr (kCluster == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
}

FUSIUM_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts loading the box at these coordinates, innermost first. Its bytes count on `done`.
FUSIUM_DEVICE void tma_load(u32 target, Barrier done, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6}], "
      "[%1];" ::"r"(target),
      "r"(done.address), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

/// The same in five dimensions, into every block of a cluster of kCluster.
template <int kCluster = 1>
FUSIUM_DEVICE void tma_load(u32 target, Barrier done, const TensorMap& map, int x, int y, int z, int w, int v) {
  if constexpr (kCluster == 1) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6, %7}], "
        "[%1];" ::"r"(target),
        "r"(done.address), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%2, "
        "{%3, %4, %5, %6, %7}], [%1], %8;" ::"r"(target),
        "r"(done.address), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v), "h"(u16{(1 << kCluster) - 1})
        : "memory");
  }
}

/// The same for `bytes` that lie together, a multiple of 16.
FUSIUM_DEVICE void bulk_load(u32 target, Barrier done, const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::"r"(target),
               "r"(done.address), "l"(source), "r"(bytes)
               : "memory");
}

/// Starts bringing a box into L2.
FUSIUM_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(w)
               : "memory");
}

FUSIUM_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z), "r"(w), "r"(v)
               : "memory");
}

/// No coordinate of a store may be negative.
FUSIUM_DEVICE void tma_store(u32 source, const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(source),
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
               : "memory");
}

/// With `add`, they are f32, and are added to what is there.
FUSIUM_DEVICE void bulk_store(void* target, u32 source, u32 bytes, bool add) {
  if (add) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
                 "r"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(source), "r"(bytes)
                 : "memory");
  }
}

FUSIUM_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's groups of stores, all but the newest kPending, have read their shared memory.
template <int kPending>
FUSIUM_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Waits until all of them have been written, too.
FUSIUM_DEVICE void finish_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Orders TMA's accesses to global memory with this thread's ordinary ones.
FUSIUM_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Adds four floats to aligned ones.
FUSIUM_DEVICE void add_to_global(float4* target, const float* values) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

FUSIUM_DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

FUSIUM_DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

/// The reverse of load_matrices.
template <bool kTransposed = false>
FUSIUM_DEVICE void store_matrices(u32 row, const u32* r) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]), "r"(r[1]),
                 "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

/// Which index of a shared operand runs along its tile's rows: that of the sum, or the result's.
enum class Major { k, mn };

/// d (64 x kColumns) = a b, plus d if `add`, over 32 bytes of the sum. KernelSource generates the specializations:
///   run<kA, kB>(float* d, u64 a_descriptor, u64 b_descriptor, bool add)
///   run<kB>(float* d, const u32* a_registers, u64 b_descriptor, bool add)
template <class T, int kColumns>
struct Wgmma;

/// Comes before products whose registers other instructions have touched.
FUSIUM_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSIUM_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for the warpgroup's groups of products, all but the newest kPending.
template <int kPending>
FUSIUM_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of these registers across this point. It does not know that wgmma is
/// asynchronous.
template <int kCount>
FUSIUM_DEVICE void pin(float (&registers)[kCount]) {
  FUSIUM_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
FUSIUM_DEVICE void pin(u32 (&registers)[kCount]) {
  FUSIUM_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

}  // namespace fusium::cuda
