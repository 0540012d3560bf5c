// A thread's run of neighbouring elements in global memory, moved kVector at a time.
#pragma once

#include "cuda/kernels/elements.cuh"

namespace fusium::cuda {

/// kCount elements as one aligned load or store moves them.
template <class T, int kCount>
struct Packet {
  static constexpr int kBytes = kCount * sizeof(T);
  u32 words[ceil_div(kBytes, 4)];

  /// Zeros unless `wanted`.
  static FUSIUM_DEVICE Packet load(const T* source, bool wanted) {
    Packet packet{};
    load_global<kBytes>(packet.words, source, wanted);
    return packet;
  }

  static FUSIUM_DEVICE Packet of(const Accumulator<T>* values) {
    Packet packet;
    FUSIUM_UNROLL
    for (int i = 0; i < ceil_div(kBytes, 4); ++i) {
      if constexpr (sizeof(T) == 2) {
        packet.words[i] = pack<T>(values[2 * i], kCount > 1 ? values[2 * i + 1] : 0);
      } else if constexpr (sizeof(T) == 4) {
        packet.words[i] = __float_as_uint(values[i]);
      } else {
        packet.words[i] = i % 2 == 0 ? __double2loint(values[i / 2]) : __double2hiint(values[i / 2]);
      }
    }
    return packet;
  }

  FUSIUM_DEVICE Accumulator<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return unpack<T>(words[i / 2], i % 2);
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(static_cast<int>(words[2 * i + 1]), static_cast<int>(words[2 * i]));
    }
  }

  FUSIUM_DEVICE void store(T* target, bool wanted) const { store_global<kBytes>(target, words, wanted); }
};

/// Reads the first `count` of kCount elements, and zeros for the rest. With kVector > 1, `stride` is 1, and `count` is
/// a multiple of kVector or at least kCount.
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
    Packet<T, kVector>::of(values + first).store(target + first * (kVector > 1 ? 1 : stride), first < count);
  }
}

/// `pointer` moved on by `count` steps of `bytes`, in one instruction.
template <class T>
FUSIUM_DEVICE T* stepped(T* pointer, int count, int bytes) {
  T* moved;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(moved) : "r"(count), "r"(bytes), "l"(pointer));
  return moved;
}

}  // namespace fusium::cuda
