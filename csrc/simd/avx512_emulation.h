#pragma once

// For test builds: SIMDe's portable intrinsics, so that the AVX-512 kernels are checked on any x86.

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <bit>

// SIMDe 0.7 has a faulty alias for the first of these, and lacks the second.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#ifndef _mm512_srai_epi32
inline __m512i _mm512_srai_epi32(__m512i v, int bits) {
  using Ints = int __attribute__((vector_size(64)));
  return std::bit_cast<__m512i>(std::bit_cast<Ints>(v) >> bits);
}
#endif
