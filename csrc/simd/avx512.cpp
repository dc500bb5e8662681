#if defined(__x86_64__)

#include "simd/kernel_includes.h"

#if defined(STOKER_EMULATE_AVX512)
#include "simd/avx512_emulation.h"
STOKER_TARGET_BEGIN("sse2")
#else
#if !defined(__clang__)
// gcc 12 mistakes the undefined operands inside its own AVX-512 intrinsics for ours.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
STOKER_TARGET_BEGIN(STOKER_AVX512_FEATURES)
#endif

namespace stoker::avx512 {

constexpr char kName[] = "avx512";

#include "simd/avx512-inl.h"
#include "simd/x86_group-inl.h"

#include "simd/kernels-inl.h"

}  // namespace stoker::avx512

STOKER_TARGET_END

#endif
