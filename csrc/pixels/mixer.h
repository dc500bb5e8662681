#pragma once

#include <optional>
#include <span>

#include "pixels/output.h"
#include "simd/kernels.h"

namespace stoker {

// How one image of a batch is mixed with another.
struct Blend {
  int partner = 0;
  double share = 1;          // of the image itself
  std::optional<Box> box{};  // If there is one, it is copied from the partner, and no sum is taken.
};

// Mixes a batch in place. Each image must be the partner of exactly one.
void mix_batch(const Kernels& kernels, std::span<const Blend> blends, Layout layout, ItemType type,
               std::span<uint8_t> images);

}  // namespace stoker
