// AMX's instructions. GCC 12's own wrappers do not tell the compiler that they read memory, and take no register
// numbers from templates.
#pragma once

#include "core/portable/prelude.hpp"

#ifdef __x86_64__
#include <asm/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FUSIUM_AMX(...) asm volatile(__VA_ARGS__ : "memory")
/// For the code around them.
#define FUSIUM_AMX_TARGET [[gnu::target("avx512f")]]
#else
#define FUSIUM_AMX(...) __builtin_trap()
#define FUSIUM_AMX_TARGET
#endif

namespace fusium::cpu::amx {

inline bool request_permission() {
#ifdef __x86_64__
  constexpr int kRequest = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  return __builtin_cpu_supports("amx-bf16") && syscall(SYS_arch_prctl, kRequest, kTileData) == 0;
#else
  return false;
#endif
}

struct alignas(64) Configuration {
  u8 palette;
  u8 reserved[15];
  u16 row_bytes[16];
  u8 rows[16];
};

inline void configure([[maybe_unused]] const Configuration& shapes) { FUSIUM_AMX("ldtilecfg %0" : : "m"(shapes)); }
inline void release() { FUSIUM_AMX("tilerelease" : :); }

template <int kRegister>
[[gnu::always_inline]] inline void zero() {
  FUSIUM_AMX("tilezero %%tmm%c0" : : "i"(kRegister));
}

/// The pitch is in words. With kOnce, the lines do not push others out of L1.
template <int kRegister, bool kOnce = false>
[[gnu::always_inline]] inline void load([[maybe_unused]] const void* rows, [[maybe_unused]] i64 pitch) {
  if constexpr (kOnce) {
    FUSIUM_AMX("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(rows), "r"(pitch), "i"(kRegister));
  } else {
    FUSIUM_AMX("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(rows), "r"(pitch), "i"(kRegister));
  }
}

template <int kRegister>
[[gnu::always_inline]] inline void store([[maybe_unused]] void* rows, [[maybe_unused]] i64 pitch) {
  FUSIUM_AMX("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(rows), "r"(pitch), "i"(kRegister));
}

template <int kSums, int kLeft, int kRight>
[[gnu::always_inline]] inline void multiply_add() {
  FUSIUM_AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace fusium::cpu::amx
