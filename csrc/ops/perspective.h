#pragma once

#include "ops/warps.h"

namespace stoker::ops {

// The parameters of torchvision's `perspective`.
struct Perspective {
  using Quadrilateral = std::array<std::array<int, 2>, 4>;  // Clockwise from the top left.

  std::array<double, 8> coefficients;  // They map the output to the input, and are all floats.

  // Returns the transform that takes the image's corner pixels to these points, if there is one.
  static std::optional<Perspective> between(Size image, const Quadrilateral& points) {
    const auto x = [&](int corner) -> double { return points[corner][0]; };
    const auto y = [&](int corner) -> double { return points[corner][1]; };
    // The map from the unit square to the points (Heckbert, 1989), scaled so as to stay whole.
    const double skew_x = x(0) - x(1) + x(2) - x(3), skew_y = y(0) - y(1) + y(2) - y(3);
    const double i = (x(1) - x(2)) * (y(3) - y(2)) - (x(3) - x(2)) * (y(1) - y(2));
    const double g = skew_x * (y(3) - y(2)) - skew_y * (x(3) - x(2));
    const double h = skew_y * (x(1) - x(2)) - skew_x * (y(1) - y(2));
    const double a = i * (x(1) - x(0)) + g * x(1), b = i * (x(3) - x(0)) + h * x(3), c = i * x(0);
    const double d = i * (y(1) - y(0)) + g * y(1), e = i * (y(3) - y(0)) + h * y(3), f = i * y(0);
    // Its inverse, scaled to the image, and such that the ninth entry is one.
    const double across = image.width - 1, down = image.height - 1, ninth = a * e - b * d;
    Perspective result{{across * (e * i - f * h), across * (c * h - b * i),
                        across * (b * f - c * e), down * (f * g - d * i), down * (a * i - c * g),
                        down * (c * d - a * f), d * h - e * g, b * g - a * h}};
    const bool has_three_in_line = i == 0 || i + g == 0 || i + h == 0 || i + g + h == 0;
    if (has_three_in_line || ninth == 0) return std::nullopt;
    auto& m = result.coefficients;
    for (double& value : m) value = static_cast<float>(value / ninth);
    // v2 divides by this to move boxes and keypoints.
    return m[0] * m[4] - m[1] * m[3] == 0 ? std::nullopt : std::optional(result);
  }

  PlacedWarp placed(Size image, const WarpStyle& style) const {
    const auto& m = coefficients;
    Warp warp = style.with({m[0], m[1], m[2], m[3], m[4], m[5]});
    warp.tilt = Point{m[6], m[7]};
    return {warp, image};
  }

  std::array<double, 8> mask_matrix(Size) const { return coefficients; }
};

struct RandomPerspective {
  double probability, distortion;
  WarpStyle style;
  STOKER_FIELDS(RandomPerspective, probability, distortion, style)

  Traits traits() const { return style.traits(); }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const Size image = steps.size();
    const bool wanted = random.chance(probability);
    const Perspective::Quadrilateral points = draw_points(image, random);
    const auto drawn = wanted ? Perspective::between(image, points) : std::nullopt;
    if (!drawn) {
      if (steps.is_tracing()) steps.trace(kName, {{"applied", false}});
      return;
    }
    const TraceValue coefficients = TraceValue::list(drawn->coefficients);
    if (steps.is_tracing()) {
      const int right = image.width - 1, bottom = image.height - 1;
      steps.trace(kName,
                  {{"applied", true},
                   {"startpoints", listed({{{0, 0}, {right, 0}, {right, bottom}, {0, bottom}}})},
                   {"endpoints", listed(points)},
                   {"coefficients", coefficients}});
    }
    add_named_warp(steps, *drawn, style, "perspective",
                   {{"startpoints", {}}, {"endpoints", {}}, {"coefficients", coefficients}});
  }

  Perspective::Quadrilateral draw_points(Size image, Random& random) const {
    const auto inset = [&](int side, bool from_end) {
      const int pixels = random.below(int(distortion * (side / 2)) + 1);
      return from_end ? side - 1 - pixels : pixels;
    };
    Perspective::Quadrilateral points;
    for (int i = 0; i < 4; ++i)
      points[i] = {inset(image.width, i == 1 || i == 2), inset(image.height, i >= 2)};
    return points;
  }

  static TraceValue listed(const Perspective::Quadrilateral& points) {
    TraceValue::List list;
    for (const auto& point : points) list.push_back(TraceValue::list(point));
    return list;
  }
};

}  // namespace stoker::ops
