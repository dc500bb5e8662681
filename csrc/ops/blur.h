#pragma once

#include <cmath>
#include <vector>

#include "plan/step_builder.h"
#include "simd/vectorised.h"

// The two Gaussian blurs: Pillow's, which is built from box blurs, and torchvision's.

namespace stoker::ops {

struct BlurScratch {
  Buffer<uint8_t> first, second;
  Buffer<uint32_t> sums;
  Buffer<float> lines;
};

// One vertical pass of Pillow's box blur. The fraction of the radius weighs in the two rows just
// outside the box, and edges repeat. `sums` has room for a line.
STOKER_INLINE void box_blur_down(Image from, float radius, uint32_t* __restrict sums, Image to) {
  const int whole = static_cast<int>(radius), width = from.size.width, last = from.size.height - 1;
  const auto weight = static_cast<uint32_t>((1 << 24) / (radius * 2 + 1));
  const uint32_t outer_weight = ((1 << 24) - (whole * 2 + 1) * weight) / 2;
  for (int c = 0; c < from.channels; ++c) {
    std::fill_n(sums, width, 0);
    for (int y = -whole - 1; y < whole; ++y) {
      const uint8_t* const line = from.line(std::clamp(y, 0, last), c);
      for (int x = 0; x < width; ++x) sums[x] += line[x];
    }
    for (int y = 0; y <= last; ++y) {
      const uint8_t* const before = from.line(std::max(y - whole - 1, 0), c);
      const uint8_t* const entering = from.line(std::min(y + whole, last), c);
      const uint8_t* const after = from.line(std::min(y + whole + 1, last), c);
      uint8_t* const __restrict line = to.line(y, c);
      for (int x = 0; x < width; ++x) {
        sums[x] += entering[x] - before[x];
        line[x] = (sums[x] * weight + (before[x] + after[x]) * outer_weight + (1 << 23)) >> 24;
      }
    }
  }
}

// Pillow's GaussianBlur, which is three box blurs along each axis. Adjust and the policies add it.
struct BoxBlurStep {
  double sigma;

  void apply(Canvas& canvas, StepState&) const {
    const Kernels& kernels = canvas.kernels();
    BlurScratch& scratch = canvas.scratch<BlurScratch>();
    const Image image = canvas.pixels();
    const Image turned = allocate_image(scratch.first, image.size.transposed(), image.channels);
    kernels.transpose_image(image, turned);
    const Image across = blur_columns(kernels, turned, scratch);
    const Image upright = allocate_image(scratch.first, image.size, image.channels);
    kernels.transpose_image(across, upright);
    copy_image(blur_columns(kernels, upright, scratch), image);
  }

  // `from` is in the first buffer and is overwritten. The result is in the second.
  Image blur_columns(const Kernels& kernels, Image from, BlurScratch& scratch) const {
    const Image to = allocate_image(scratch.second, from.size, from.channels);
    uint32_t* const sums = scratch.sums.reserve(from.size.width);
    run_vectorised<box_blur_down>(kernels, from, radius(), sums, to);
    run_vectorised<box_blur_down>(kernels, to, radius(), sums, from);
    run_vectorised<box_blur_down>(kernels, from, radius(), sums, to);
    return to;
  }

  // Returns the radius of a box whose three passes have this deviation (Gwosdek and others, 2011).
  // The mixture of floats and doubles is Pillow's.
  float radius() const {
    const float variance = static_cast<float>(sigma) * static_cast<float>(sigma) / 3;
    const auto length = static_cast<float>(std::sqrt(12.0 * variance + 1));
    const auto whole = static_cast<float>(std::floor((length - 1.0) / 2));
    const float numerator = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    return whole + numerator / (6 * (variance - (whole + 1) * (whole + 1)));
  }
};

// weights[i] is for the taps at a distance of i, on both sides.
template <class T>
STOKER_INLINE void convolve(const T* centre, ptrdiff_t step, std::span<const float> weights,
                            int count, float* __restrict to) {
  for (int x = 0; x < count; ++x) to[x] = weights[0] * centre[x];
  for (ptrdiff_t i = 1; i < std::ssize(weights); ++i) {
    const T *before = centre - i * step, *after = centre + i * step;
    const float weight = weights[i];
    for (int x = 0; x < count; ++x) to[x] += weight * (before[x] + after[x]);
  }
}

// `from` is larger than `to` by the reach of the weights on every side.
STOKER_INLINE void convolve_image(Image from, std::span<const float> across,
                                  std::span<const float> down, Buffer<float>* scratch, Image to) {
  const int padded_width = round_up(from.size.width, kMaxVector / 2), width = to.size.width;
  float* const columns = scratch->reserve(size_t(padded_width) + width);
  float* const values = columns + padded_width;
  for (int y = 0; y < to.size.height; ++y) {
    for (int c = 0; c < to.channels; ++c) {
      convolve(from.line(y + int(down.size()) - 1, c), from.row_stride, down, padded_width,
               columns);
      convolve(columns + across.size() - 1, 1, across, width, values);
      uint8_t* const __restrict line = to.line(y, c);
      for (int x = 0; x < width; ++x) line[x] = clip_to_level(int(std::nearbyint(values[x])));
    }
  }
}

// torchvision's blur, but one axis at a time. torch sums the whole square in an order that depends
// on the CPU, so a value that lies right between two levels can round the other way.
struct GaussianBlurStep {
  Size kernel;
  double sigma;

  void apply(Canvas& canvas, StepState&) const {
    BlurScratch& scratch = canvas.scratch<BlurScratch>();
    const Image image = canvas.pixels();
    const std::vector<float> across = weights(kernel.width), down = weights(kernel.height);
    const auto crop = PaddedCrop::around(image.size, int(across.size()) - 1, int(down.size()) - 1,
                                         {Padding::kReflect});
    const Image padded = allocate_image(scratch.first, crop.box.size(), image.channels);
    canvas.kernels().crop_padded(image, crop, padded);
    run_vectorised<convolve_image>(canvas.kernels(), padded, std::span(across), std::span(down),
                                   &scratch.lines, image);
  }

  // Returns the weights from the centre outwards, without those too small to show in a float sum.
  std::vector<float> weights(int taps) const {
    std::vector<double> density{1};
    double total = 1;
    for (int i = 1; i <= taps / 2; ++i) {
      const double value = std::exp(-0.5 * (i / sigma) * (i / sigma));
      if (value < 0x1p-28) break;
      density.push_back(value);
      total += 2 * value;
    }
    std::vector<float> result;
    for (double value : density) result.push_back(static_cast<float>(value / total));
    return result;
  }
};

// torchvision's op of this name.
struct GaussianBlur {
  Size kernel;
  Interval sigma;
  STOKER_FIELDS(GaussianBlur, kernel, sigma)

  Traits traits() const {
    return {.is_random = sigma.low < sigma.high,
            .remark = "within one level of torchvision's, which depends on the CPU"};
  }

  void draw(StepBuilder& steps) const {
    if (kernel.width / 2 >= steps.size().width || kernel.height / 2 >= steps.size().height)
      steps.refuse("the blur's kernel is too large for");
    Random random = steps.next_random();
    const double drawn = uniform_float(sigma, random);
    if (steps.is_tracing()) steps.trace(kName, {{"sigma", drawn}});
    steps.add(GaussianBlurStep{kernel, drawn});
  }
};

}  // namespace stoker::ops
