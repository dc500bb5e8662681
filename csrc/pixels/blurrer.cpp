#include "pixels/blurrer.h"

#include <cmath>
#include <vector>

#include "pixels/border.h"

namespace stoker {
namespace {

// Of a box whose three passes have this deviation (Gwosdek and others, 2011). The mixture of floats
// and doubles is Pillow's.
float box_radius(float sigma) {
  const float variance = sigma * sigma / 3;
  const auto length = static_cast<float>(std::sqrt(12.0 * variance + 1));
  const auto whole = static_cast<float>(std::floor((length - 1.0) / 2));
  const float numerator = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
  return whole + numerator / (6 * (variance - (whole + 1) * (whole + 1)));
}

// From the centre outwards, leaving out those too small to show in a float sum.
std::vector<float> gaussian_weights(int taps, double sigma) {
  std::vector<double> density{1};
  double total = 1;
  for (int i = 1; i <= taps / 2; ++i) {
    const double value = std::exp(-0.5 * (i / sigma) * (i / sigma));
    if (value < 0x1p-28) break;
    density.push_back(value);
    total += 2 * value;
  }
  std::vector<float> weights;
  for (double value : density) weights.push_back(static_cast<float>(value / total));
  return weights;
}

}  // namespace

void Blurrer::blur_with_boxes(Image from, double sigma, Image to) {
  const float radius = box_radius(static_cast<float>(sigma));
  const Image turned = allocate_image(first_, from.size.transposed());
  kernels_.transpose_image(from, turned);
  const Image across = blur_columns(turned, radius);
  const Image upright = allocate_image(first_, from.size);
  kernels_.transpose_image(across, upright);
  copy_image(blur_columns(upright, radius), to);
}

// `from` is in first_, and the result in second_.
Image Blurrer::blur_columns(Image from, float radius) {
  const Image to = allocate_image(second_, from.size);
  uint32_t* const sums = sums_.reserve(from.size.width);
  kernels_.box_blur_down(from, radius, sums, to);
  kernels_.box_blur_down(to, radius, sums, from);
  kernels_.box_blur_down(from, radius, sums, to);
  return to;
}

void Blurrer::blur_with_kernel(Image from, Size kernel, double sigma, Image to) {
  const auto across = gaussian_weights(kernel.width, sigma);
  const auto down = gaussian_weights(kernel.height, sigma);
  const auto crop = PaddedCrop::around(from.size, int(across.size()) - 1, int(down.size()) - 1,
                                       {Padding::kReflect});
  const Image padded = allocate_image(first_, crop.box.size());
  kernels_.crop_padded(from, crop, padded);
  kernels_.gaussian_blur(padded, across, down, lines_, to);
}

}  // namespace stoker
