#pragma once

#include <span>
#include <vector>

#include "pixels/image.h"

// What the blur kernels in blur-inl.h are given.

namespace stoker {

// One of Pillow's box blurs. The fraction of its radius weighs in the two pixels just outside the
// box. Weights are in units of 2^-24.
struct BoxFilter {
  explicit BoxFilter(float radius)
      : reach(static_cast<int>(radius)),
        weight(static_cast<uint32_t>((1 << 24) / (radius * 2 + 1))),
        outer_weight(((1 << 24) - (reach * 2 + 1) * weight) / 2) {}

  int reach;  // The box has this many whole pixels on each side of its centre.
  uint32_t weight, outer_weight;
};

// A blur in floats, done one axis at a time.
struct Convolution {
  // Weight i is for the taps at a distance of i, on both sides.
  std::span<const float> across, down;

  // The rest is for a result that has to equal one sum over a whole rectangle of weights, taken row
  // by row with fused multiply-adds. The two ways differ by less than `error`, so only values that
  // close to the middle between two levels are summed again.
  std::span<const float> rectangle{};
  Size rectangle_size{};
  float error = 0;
};

struct BlurScratch {
  struct Place {
    int x, y, channel;
  };

  Buffer<uint8_t> first, second;
  Buffer<uint16_t> words;
  Buffer<uint32_t> sums;
  Buffer<float> lines;
  std::vector<const float*> window;
  std::vector<Place> close_calls;
};

}  // namespace stoker
