#include "simd/kernel_includes.h"

namespace stoker::plain {

constexpr char kName[] = "plain";

#include "simd/plain-inl.h"
#include "simd/plain_group-inl.h"

#include "simd/kernels-inl.h"

}  // namespace stoker::plain
