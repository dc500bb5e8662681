#if defined(__aarch64__)

#include <arm_neon.h>

#include "simd/kernel_includes.h"

namespace stoker::neon {

constexpr char kName[] = "neon";

#include "simd/neon-inl.h"
#include "simd/plain_group-inl.h"

#include "simd/kernels-inl.h"

}  // namespace stoker::neon

#endif
