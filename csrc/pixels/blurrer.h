#pragma once

#include "simd/kernels.h"

namespace stoker {

class Blurrer {
 public:
  explicit Blurrer(const Kernels& kernels) : kernels_(kernels) {}

  // Pillow's GaussianBlur, which is three box blurs along each axis.
  void blur_with_boxes(Image from, double sigma, Image to);

  // torchvision's, but one axis at a time. torch sums the whole square in an order that depends on
  // the CPU, so a value that lies right between two levels can round the other way.
  void blur_with_kernel(Image from, Size kernel, double sigma, Image to);

 private:
  Image blur_columns(Image from, float radius);

  const Kernels& kernels_;
  Buffer<uint8_t> first_;
  Buffer<uint8_t> second_;
  Buffer<uint32_t> sums_;
  Buffer<float> lines_;
};

}  // namespace stoker
