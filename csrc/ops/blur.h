#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "pixels/blur.h"
#include "plan/step_builder.h"

// The two Gaussian blurs: Pillow's, which is built from box blurs, and torchvision's.

namespace stoker::ops {

// Pillow's GaussianBlur, which is three box blurs along each axis.
struct BoxBlurStep {
  double sigma;

  void apply(Canvas& canvas, StepState&) const {
    canvas.kernels().box_blur(BoxFilter(radius()), canvas.pixels(), canvas.scratch<BlurScratch>());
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

// Pillow's GaussianBlur with a random radius, as the self-supervised recipes apply it.
struct BoxBlur {
  double probability;
  Interval radius;
  STOKER_FIELDS(BoxBlur, probability, radius)

  Traits traits() const {
    return {.is_random = is_uncertain(probability) || radius.low < radius.high};
  }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    if (!random.chance(probability)) {
      if (steps.is_tracing()) steps.trace("GaussianBlur", {{"applied", false}});
      return;
    }
    const double drawn = random.uniform(radius.low, radius.high);
    if (steps.is_tracing()) steps.trace("GaussianBlur", {{"applied", true}, {"radius", drawn}});
    steps.add(BoxBlurStep{drawn});
  }
};

// Convolves the canvas in place, with a mirrored border that is as wide as half of `taps`.
inline void convolve_mirrored(Canvas& canvas, const Convolution& convolution, Size taps) {
  BlurScratch& scratch = canvas.scratch<BlurScratch>();
  const Image image = canvas.pixels();
  const auto crop =
      PaddedCrop::around(image.size, taps.width / 2, taps.height / 2, {Padding::kReflect});
  const Image padded = allocate_image(scratch.first, crop.box.size(), image.channels);
  canvas.kernels().crop_padded(image, crop, padded);
  canvas.kernels().convolve(padded, convolution, scratch, image);
}

inline void require_room_to_mirror(const StepBuilder& steps, Size taps) {
  if (taps.width / 2 >= steps.size().width || taps.height / 2 >= steps.size().height)
    steps.refuse("the blur's kernel is too large for");
}

// torchvision's blur, but one axis at a time. torch sums the whole square in an order that depends
// on the CPU, so a value that lies right between two levels can round the other way.
struct GaussianBlurStep {
  Size kernel;
  double sigma;

  void apply(Canvas& canvas, StepState&) const {
    const std::vector<float> across = weights(kernel.width), down = weights(kernel.height);
    convolve_mirrored(canvas, {across, down},
                      {2 * int(across.size()) - 1, 2 * int(down.size()) - 1});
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
    require_room_to_mirror(steps, kernel);
    Random random = steps.next_random();
    const double drawn = uniform_float(sigma, random);
    if (steps.is_tracing()) steps.trace(kName, {{"sigma", drawn}});
    steps.add(GaussianBlurStep{kernel, drawn});
  }
};

// Blurs with the given weights, which are torch's own for each axis, and a mirrored border.
//
// Each weight of the rectangle is the product of two of them, and the taps are added row by row
// with fused multiply-adds. That is torch's result bit for bit wherever its conv2d adds in that
// order, which depends on its build and on the CPU. The caller has to find that out.
struct Convolve {
  std::vector<float> across, down;
  STOKER_FIELDS(Convolve, across, down)

  Traits traits() const { return {}; }

  void draw(StepBuilder& steps) const {
    if (!is_blur(across) || !is_blur(down))
      steps.refuse(
          "only an odd number of symmetric weights, at most 255 and summing to one, can blur");
    require_room_to_mirror(steps, taps());
    steps.add(ConvolveStep{this});
  }

  Size taps() const { return {int(across.size()), int(down.size())}; }

  static bool is_blur(const std::vector<float>& weights) {
    const auto is_close = [](float a, float b) { return std::abs(a - b) <= 1e-5f * a + 1e-9f; };
    return weights.size() % 2 == 1 && weights.size() < 256 &&
           std::equal(weights.begin(), weights.end(), weights.rbegin(), is_close) &&
           std::ranges::all_of(
               weights, [](float weight) { return weight >= 0; }) &&
           std::abs(std::accumulate(weights.begin(), weights.end(), 0.0) - 1) < 1e-4;
  }

  struct ConvolveStep {
    const Convolve* op;

    void apply(Canvas& canvas, StepState&) const {
      // The most that one operation can round a value below 256 by.
      constexpr double kRounding = 0x1p-17;
      const std::vector<float> across = outwards(op->across), down = outwards(op->down);
      const auto [width, height] = op->taps();
      std::vector<float> rectangle;
      rectangle.reserve(size_t(width) * height);
      // One axis at a time, each pair of taps is added, multiplied and added again.
      double error = 3 * kRounding * double(across.size() + down.size());
      for (int y = 0; y < height; ++y) {
        for (int x = 0; x < width; ++x) {
          const double weight = rectangle.emplace_back(op->down[y] * op->across[x]);
          const double used = weight_at(down, y - height / 2) * weight_at(across, x - width / 2);
          error += 255 * std::abs(weight - used) + std::min(kRounding, 255 * weight);
        }
      }
      const auto bound = static_cast<float>(error * 1.01);
      convolve_mirrored(canvas, {across, down, rectangle, op->taps(), bound}, op->taps());
    }

    // Returns the weights from the centre outwards, without those too small to be worth a tap.
    static std::vector<float> outwards(const std::vector<float>& weights) {
      std::vector<float> half(weights.begin() + weights.size() / 2, weights.end());
      while (half.size() > 1 && half.back() < 0x1p-22f) half.pop_back();
      return half;
    }

    static double weight_at(const std::vector<float>& half, int offset) {
      return std::abs(offset) < std::ssize(half) ? half[std::abs(offset)] : 0;
    }
  };
};

}  // namespace stoker::ops
