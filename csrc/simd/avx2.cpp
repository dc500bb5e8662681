#if defined(__x86_64__)

#include <immintrin.h>

#include "simd/kernel_includes.h"

STOKER_TARGET_BEGIN(STOKER_AVX2_FEATURES)

namespace stoker::avx2 {

constexpr char kName[] = "avx2";

#include "simd/avx2-inl.h"
#include "simd/x86_group-inl.h"

#include "simd/kernels-inl.h"

}  // namespace stoker::avx2

STOKER_TARGET_END

#endif
