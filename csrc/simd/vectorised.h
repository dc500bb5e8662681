#pragma once

#include "simd/kernels.h"
#include "simd/portability.h"

// Lets an op keep its kernel in its own file. The kernel is a STOKER_INLINE function of plain
// loops, which the compiler vectorises once for each instruction set. A kernel that is written
// against the vector layer goes into the table in simd/kernels.h instead.

namespace stoker {

#if defined(__x86_64__) && !defined(STOKER_EMULATE_AVX512)
#define STOKER_WITH_FEATURES(features) __attribute__((target(features)))
#else
#define STOKER_WITH_FEATURES(features)
#endif

template <auto kKernel, class... Arguments>
STOKER_WITH_FEATURES(STOKER_AVX512_FEATURES)
auto run_with_avx512(Arguments... arguments) {
  return kKernel(arguments...);
}

template <auto kKernel, class... Arguments>
STOKER_WITH_FEATURES(STOKER_AVX2_FEATURES)
auto run_with_avx2(Arguments... arguments) {
  return kKernel(arguments...);
}

#undef STOKER_WITH_FEATURES

// Calls `kKernel(arguments...)`, compiled for the instruction set of `kernels`. The arguments are
// copied, so pass views and pointers.
template <auto kKernel, class... Arguments>
auto run_vectorised(const Kernels& kernels, Arguments... arguments) {
  if (kernels.vector_bytes == 64) return run_with_avx512<kKernel>(arguments...);
  if (kernels.vector_bytes == 32) return run_with_avx2<kKernel>(arguments...);
  return kKernel(arguments...);
}

}  // namespace stoker
