// Choosing the CPU's vector instructions at run time, so that one binary serves every machine.
#pragma once

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#include <immintrin.h>
#define MID_HAS_AVX512 1
// For code in intrinsics. Call it only if `use_avx512()`.
#define MID_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,popcnt"), flatten))
// For plain loops: one copy for each instruction set, picked when the module loads.
#define MID_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#else
#define MID_VECTORISED
#endif

namespace mid_fast {

inline bool avx512_allowed = true;  // the tests turn it off, to reach the portable loops on any machine

inline bool use_avx512() {
#ifdef MID_HAS_AVX512
  return avx512_allowed && __builtin_cpu_supports("avx512vnni");  // every CPU with this has the others too
#else
  return false;
#endif
}

}  // namespace mid_fast
