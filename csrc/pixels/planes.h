#pragma once

#include "simd/vectorised.h"

namespace stoker {

// Copies pixels of three interleaved floats into three planes, which follow one another.
STOKER_INLINE void split_floats(const float* __restrict from, size_t pixels, float* __restrict to) {
  float* const __restrict green = to + pixels;
  float* const __restrict blue = green + pixels;
  for (size_t i = 0; i < pixels; ++i) {
    to[i] = from[3 * i];
    green[i] = from[3 * i + 1];
    blue[i] = from[3 * i + 2];
  }
}

}  // namespace stoker
