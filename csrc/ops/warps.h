#pragma once

#include <cmath>
#include <numbers>

#include "ops/crops.h"
#include "pixels/warper.h"
#include "plan/step_builder.h"

// Rotations and other affine transforms. Each matrix is worked out in the order of its original,
// since a last bit can decide which way a pixel is truncated.

namespace stoker::ops {

struct WarpStep {
  Warp warp;

  void apply(Canvas& canvas, StepState& step) const {
    const Image from = canvas.pixels_for(warp.fill.value_or(Colour{}));
    canvas.scratch<Warper>().run(canvas.kernels(), from, warp, canvas.new_pixels(step.output));
  }
};

inline void record_warp(StepBuilder& steps, const Warp& warp, Size output) {
  if (!steps.is_recording_moves()) return;
  steps.record_move("warp", output,
                    {{"matrix", TraceValue::list(warp.matrix)},
                     {"filter", name_of(warp.filter)},
                     {"origin", warp.arithmetic == Arithmetic::kPillow ? "corner" : "centre"}});
}

inline void add_warp(StepBuilder& steps, const Warp& warp, Size output) {
  record_warp(steps, warp, output);
  steps.add(WarpStep{warp}, output);
}

inline double radians(double degrees) { return degrees * (std::numbers::pi / 180); }

// Python's `degrees % 360`.
inline double within_one_turn(double degrees) {
  const double rest = std::fmod(degrees, 360);
  return rest < 0 ? rest + 360 : rest;
}

// Python's round(value, 15). The product is rounded too, so its exact error settles close calls.
inline double to_15_decimals(double value) {
  const double rounded = std::nearbyint(value * 1e15), error = std::fma(value, 1e15, -rounded);
  return (rounded + (error > 0.5) - (error < -0.5)) / 1e15;
}

inline Point map_point(const Matrix& m, double x, double y) {
  return {m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]};
}

// The parameters of torchvision's `affine`. Angles are in degrees.
struct AffineParameters {
  Point centre{};
  double angle = 0;
  Point translate{};
  double scale = 1;
  Point shear{};

  Matrix matrix(Library library) const {
    const double turn = radians(angle), slope = std::tan(radians(shear.x));
    const double slant = radians(shear.y);
    const double cosine = std::cos(turn - slant), sine = std::sin(turn - slant);
    const double a = cosine / std::cos(slant), c = sine / std::cos(slant);
    const double x = centre.x + translate.x, y = centre.y + translate.y;
    if (library == Library::kV2) {
      const double b = -(a * slope + std::sin(turn)), d = std::cos(turn) - c * slope;
      Matrix m{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
      m[2] = centre.x - m[0] * x - m[1] * y;
      m[5] = centre.y - m[3] * x - m[4] * y;
      return m;
    }
    const double b = -cosine * slope / std::cos(slant) - std::sin(turn);
    const double d = -sine * slope / std::cos(slant) + std::cos(turn);
    Matrix m{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
    m[2] = m[0] * -x + m[1] * -y + centre.x;
    m[5] = m[3] * -x + m[4] * -y + centre.y;
    return m;
  }
};

constexpr Traits kFixedWarp{.moves_pixels = true, .warps = true};
constexpr Traits kRandomWarp{.is_random = true, .moves_pixels = true, .warps = true};

// Swaps rows and columns.
struct TransposeStep {
  std::optional<Box> input_window(StepState& step) const {
    return Box{step.output_window.y, step.output_window.x};
  }

  void apply(Canvas& canvas, StepState&) const {
    const Image from = canvas.pixels();
    canvas.kernels().transpose_image(from, canvas.new_pixels(from.size.transposed()));
  }
};

// Pillow's `transpose`: a flip, a quarter turn, or both.
struct Transpose {
  int method;  // The value of Pillow's Image.Transpose, from 0 to 6.
  STOKER_FIELDS(Transpose, method)

  Orientation orientation() const {
    constexpr int kExifNumbers[] = {2, 4, 8, 3, 6, 5, 7};
    return Orientation::of(kExifNumbers[std::clamp(method, 0, 6)]);
  }

  Traits traits() const { return {.moves_pixels = true, .warps = orientation().transposed}; }

  MaybeSize output_size(MaybeSize input) const {
    return input ? MaybeSize(orientation().upright(*input)) : input;
  }

  void draw(StepBuilder& steps) const {
    if (method < 0 || method > 6) steps.refuse("only a method from 0 to 6 can transpose");
    const auto [transposed, mirrored, upside_down] = orientation();
    if (transposed) {
      record_warp(steps, {{0, 1, 0, 1, 0, 0}, Filter::kNearest, {}}, steps.size().transposed());
      steps.add(TransposeStep{}, steps.size().transposed());
    }
    if (mirrored) Flip{true, {}}.draw(steps);
    if (upside_down) Flip{false, {}}.draw(steps);
  }
};

// Pillow's `transform` with the given affine matrix, which maps the output to the input.
struct Affine {
  Matrix matrix;
  Size size;
  Filter filter;  // Nearest, bilinear or bicubic, as for all warps.
  Colour fill;
  STOKER_FIELDS(Affine, matrix, size, filter, fill)

  Traits traits() const { return kFixedWarp; }
  MaybeSize output_size(MaybeSize) const { return size; }
  void draw(StepBuilder& steps) const { add_warp(steps, {matrix, filter, fill}, size); }
};

// Pillow's `rotate`, by the given angle.
struct Rotate {
  double degrees;
  Filter filter;
  bool expand;
  std::optional<Point> centre;
  Colour fill;
  STOKER_FIELDS(Rotate, degrees, filter, expand, centre, fill)

  Traits traits() const { return kFixedWarp; }
  MaybeSize output_size(MaybeSize input) const { return expand ? std::nullopt : input; }

  void draw(StepBuilder& steps) const {
    const Size image = steps.size();
    const double angle = within_one_turn(degrees);
    if (!centre && add_quarter_turns(steps, angle)) return;
    const double cosine = to_15_decimals(std::cos(-radians(angle)));
    const double sine = to_15_decimals(std::sin(-radians(angle)));
    const Point pivot = centre.value_or(Point{image.width / 2., image.height / 2.});
    Matrix m{cosine, sine, 0, -sine, cosine, 0};
    const Point origin = map_point(m, -pivot.x, -pivot.y);
    m[2] = origin.x + pivot.x;
    m[5] = origin.y + pivot.y;
    const Size output = expand ? expand_to_fit(image, m) : image;
    add_warp(steps, {m, filter, fill}, output);
  }

  // Returns false unless this is one of the turns that Pillow does by copying pixels.
  bool add_quarter_turns(StepBuilder& steps, double angle) const {
    const Size image = steps.size();
    const double w = image.width, h = image.height;
    const auto copy = [&](Matrix m, Size size) {
      add_warp(steps, {m, Filter::kNearest, {}}, size);
      return true;
    };
    if (angle == 0) return copy({1, 0, 0, 0, 1, 0}, image);
    if (angle == 180) return copy({-1, 0, w, 0, -1, h}, image);
    if (!expand && w != h) return false;
    if (angle == 90) return copy({0, -1, w, 1, 0, 0}, image.transposed());
    if (angle == 270) return copy({0, 1, 0, -1, 0, h}, image.transposed());
    return false;
  }

  // Returns the size that holds all four corners, and shifts the matrix to match.
  static Size expand_to_fit(Size image, Matrix& m) {
    const double w = image.width, h = image.height;
    const Point a = map_point(m, 0, 0), b = map_point(m, w, 0), c = map_point(m, w, h),
                d = map_point(m, 0, h);
    const auto [left, right] = std::minmax({a.x, b.x, c.x, d.x});
    const auto [top, bottom] = std::minmax({a.y, b.y, c.y, d.y});
    const double width = std::ceil(right) - std::floor(left),
                 height = std::ceil(bottom) - std::floor(top);
    const Point origin = map_point(m, -(width - w) / 2, -(height - h) / 2);
    m[2] = origin.x;
    m[5] = origin.y;
    return {round_to_int(width), round_to_int(height)};
  }
};

struct RandomRotation {
  Interval degrees;
  Filter filter;
  bool expand;
  std::optional<Point> centre;
  Colour fill;
  STOKER_FIELDS(RandomRotation, degrees, filter, expand, centre, fill)

  Traits traits() const { return kRandomWarp; }
  MaybeSize output_size(MaybeSize input) const { return expand ? std::nullopt : input; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const double angle = uniform_float(degrees, random);
    if (steps.is_tracing()) steps.trace(kName, {{"angle", angle}});
    Rotate{angle, filter, expand, centre, fill}.draw(steps);
  }
};

struct RandomAffine {
  Interval degrees;
  Point translate;  // The largest shift, as fractions of the sides.
  Interval scale, shear_x, shear_y;
  Filter filter;
  std::optional<Point> centre;
  Colour fill;
  Library library;
  STOKER_FIELDS(RandomAffine, degrees, translate, scale, shear_x, shear_y, filter, centre, fill,
                library)

  Traits traits() const { return kRandomWarp; }

  void draw(StepBuilder& steps) const {
    const Size image = steps.size();
    Random random = steps.next_random();
    const auto shift = [&](double most) { return round_to_int(random.uniform(-most, most)); };
    const double angle = uniform_float(degrees, random);
    const int across = shift(translate.x * image.width);
    const int down = shift(translate.y * image.height);
    const double factor = uniform_float(scale, random);
    const Point shear{uniform_float(shear_x, random), uniform_float(shear_y, random)};
    if (steps.is_tracing()) {
      steps.trace(kName, {{"angle", angle},
                          {"translate", TraceValue::List{across, down}},
                          {"scale", factor},
                          {"shear", TraceValue::List{shear.x, shear.y}}});
    }
    const Point pivot = centre.value_or(Point{image.width * 0.5, image.height * 0.5});
    const AffineParameters drawn{pivot, angle, {double(across), double(down)}, factor, shear};
    add_warp(steps, {drawn.matrix(library), filter, fill}, image);
  }
};

}  // namespace stoker::ops
