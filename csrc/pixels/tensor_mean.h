#pragma once

#include <bit>
#include <utility>

#include "pixels/adjustment.h"
#include "simd/vectorised.h"

// The mean grey level that torchvision's contrast takes of a uint8 tensor.
//
// Above 256 x 256 pixels, a sum of levels no longer fits a float, so its last bit depends on the
// order of the additions. The order here is that of torch on one x86 thread, as in a DataLoader's
// worker.

namespace stoker {

// Writes the grey level of each pixel, row after row with no gaps.
template <Arithmetic kArithmetic>
STOKER_INLINE void flatten_to_grey(Image image, uint8_t* __restrict to) {
  for (int y = 0; y < image.size.height; ++y, to += image.size.width) {
    const uint8_t *red = image.line(y, 0), *green = image.line(y, 1), *blue = image.line(y, 2);
    for (int x = 0; x < image.size.width; ++x)
      to[x] = static_cast<uint8_t>(grey_of<kArithmetic>(red[x], green[x], blue[x]));
  }
}

// torch adds groups of four vectors of eight floats. To limit the error, it passes each full sum on
// to the next of four tiers.
STOKER_INLINE float sum_as_torch(const uint8_t* levels, size_t count) {
  constexpr size_t kWidth = 8, kGroup = 4 * kWidth, kTiers = 4;
  const size_t groups = count / kGroup;
  const size_t bits = std::max<size_t>(4, std::bit_width(std::max<size_t>(groups, 1) - 1) / kTiers);
  float sums[kTiers][kGroup] = {};
  for (size_t done = 1; done <= groups; ++done, levels += kGroup) {
    for (size_t i = 0; i < kGroup; ++i) sums[0][i] += levels[i];
    for (size_t tier = 1; tier < kTiers && size_t(std::countr_zero(done)) >= tier * bits; ++tier) {
      for (size_t i = 0; i < kGroup; ++i) sums[tier][i] += std::exchange(sums[tier - 1][i], 0);
    }
  }
  float* const lanes = sums[0];
  for (size_t tier = 1; tier < kTiers; ++tier) {
    for (size_t i = 0; i < kGroup; ++i) lanes[i] += sums[tier][i];
  }
  const size_t rest = count % kGroup, in_vectors = rest / kWidth * kWidth;
  for (size_t i = 0; i < in_vectors; ++i) lanes[i % kWidth] += levels[i];
  for (size_t i = kWidth; i < kGroup; ++i) lanes[i % kWidth] += lanes[i];
  float total = 0;
  for (size_t i = in_vectors; i < rest; ++i) total += levels[i];
  for (size_t i = 0; i < kWidth; ++i) total += lanes[i];
  return total;
}

class TensorMean {
 public:
  // `weights` says whose weights turn the three channels into one.
  float of(const Kernels& kernels, Image image, Arithmetic weights) {
    const size_t count = size_t(image.size.width) * image.size.height;
    uint8_t* const grey = grey_.reserve(count);
    if (weights == Arithmetic::kPillow) {
      run_vectorised<flatten_to_grey<Arithmetic::kPillow>>(kernels, image.as_rgb(), grey);
    } else if (weights == Arithmetic::kTensorV1) {
      run_vectorised<flatten_to_grey<Arithmetic::kTensorV1>>(kernels, image.as_rgb(), grey);
    } else {
      run_vectorised<flatten_to_grey<Arithmetic::kTensorV2>>(kernels, image.as_rgb(), grey);
    }
    return run_vectorised<sum_as_torch>(kernels, grey, count) / static_cast<float>(count);
  }

 private:
  Buffer<uint8_t> grey_;
};

}  // namespace stoker
