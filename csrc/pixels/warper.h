#pragma once

#include <vector>

#include "pixels/border.h"
#include "pixels/warp.h"
#include "simd/kernels.h"

namespace stoker {

// Carries out affine transforms, each by the method that Pillow or torch would pick for it.
class Warper {
 public:
  // Throws std::invalid_argument for an input of 2 GiB or more.
  void run(const Kernels& kernels, Image from, const Warp& warp, Image to);

 private:
  void scale_nearest(Image from, const Warp& warp, Image to);
  void run_transposed(Image from, const Warp& warp, Image to);
  void run_packed(Image from, const Warp& warp, Image to);
  Image with_margin(Image image, Padding mode);

  const Kernels* kernels_ = nullptr;
  Buffer<uint8_t> padded_;
  Buffer<uint8_t> transposed_;
  Buffer<uint32_t> packed_;
  std::vector<int> columns_;
};

}  // namespace stoker
