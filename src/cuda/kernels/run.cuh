// A thread's run of neighbouring elements in global memory, moved kVector at a time.
#pragma once

#include "cuda/kernels/elements.cuh"

namespace fusium::cuda {

/// kCount elements as one aligned load or store moves them.
template <class T, int kCount>
struct alignas(lesser(kCount * static_cast<int>(sizeof(T)), 16)) Packet {
  static constexpr bool kPaired = sizeof(T) == 2 && kCount % 2 == 0;
  Select<kPaired, u32, T> words[kPaired ? kCount / 2 : kCount];

  /// Zeros unless `valid`.
  static FUSIUM_DEVICE Packet load(const T* source, bool valid = true) {
    Packet packet{};
    if (valid) packet = *reinterpret_cast<const Packet*>(source);
    return packet;
  }

  FUSIUM_DEVICE Accumulator<T> operator[](int i) const {
    if constexpr (kPaired) {
      return unpack<T>(words[i / 2], i % 2);
    } else {
      return widen(words[i]);
    }
  }

  static FUSIUM_DEVICE void store(T* target, const Accumulator<T>* values) {
    Packet packet;
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        packet.words[i / 2] = pack<T>(values[i], values[i + 1]);
      } else {
        packet.words[i] = narrow<T>(values[i]);
      }
    }
    *reinterpret_cast<Packet*>(target) = packet;
  }
};

/// Reads the first `count` of kCount elements, and zeros for the rest. With kVector > 1, `stride` is 1, and `count` is a
/// multiple of kVector or at least kCount.
template <int kCount, int kVector, class T>
FUSIUM_DEVICE void load_run(const T* source, i64 stride, int count, Accumulator<T>* values) {
  FUSIUM_UNROLL
  for (int first = 0; first < kCount; first += kVector) {
    const auto packet = Packet<T, kVector>::load(source + first * (kVector > 1 ? 1 : stride), first < count);
    FUSIUM_UNROLL
    for (int i = 0; i < kVector; ++i) values[first + i] = packet[i];
  }
}

template <int kCount, int kVector, class T>
FUSIUM_DEVICE void store_run(T* target, i64 stride, int count, const Accumulator<T>* values) {
  FUSIUM_UNROLL
  for (int first = 0; first < kCount; first += kVector) {
    if (first < count) Packet<T, kVector>::store(target + first * (kVector > 1 ? 1 : stride), values + first);
  }
}

}  // namespace fusium::cuda
