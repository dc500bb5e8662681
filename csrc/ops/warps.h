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

// A warp for one image, with the size of its result.
struct PlacedWarp {
  Warp warp;
  Size output;
};

// Adds a warp that no box or mask can follow.
inline void add_warp(StepBuilder& steps, const PlacedWarp& placed) {
  record_warp(steps, placed.warp, placed.output);
  steps.add(WarpStep{placed.warp}, placed.output);
}

inline TraceValue traced(std::optional<Point> point) {
  return point ? TraceValue(TraceValue::List{point->x, point->y}) : TraceValue();
}

constexpr const char* kTensorWarpRemark =
    "the same on every CPU, where torch's warps of tensors differ slightly among them";

// How one of torchvision's warps samples its image.
struct WarpStyle {
  Filter filter;
  std::optional<Colour> fill;
  Reference reference;
  STOKER_FIELDS(WarpStyle, filter, fill, reference)

  Warp with(const Matrix& matrix) const { return {matrix, filter, fill, reference.arithmetic()}; }

  // Returns what a matrix has to be given for this centre, which by default is the image's.
  Point pivot(std::optional<Point> centre, Size image) const {
    const Point half{image.width * 0.5, image.height * 0.5}, point = centre.value_or(half);
    return reference.tensor ? Point{point.x - half.x, point.y - half.y} : point;
  }

  Traits traits() const {
    return {.is_random = true,
            .moves_pixels = true,
            .warps = true,
            .remark = reference.tensor ? kTensorWarpRemark : ""};
  }
};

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

// The style in which v2 warps a mask, even beside a PIL image.
constexpr WarpStyle kMaskStyle{Filter::kNearest, {}, {Library::kV2, true, true}};

// Adds a warp that a target follows by calling v2's `function` with these arguments.
template <class Parameters>
void add_named_warp(StepBuilder& steps, const Parameters& drawn, const WarpStyle& style,
                    const char* function, TraceValue::Fields arguments) {
  const auto [warp, output] = drawn.placed(steps.size(), style);
  if (steps.is_recording_moves()) {
    steps.record_move(function, output,
                      {{"arguments", std::move(arguments)},
                       {"tensor_matrix", TraceValue::list(drawn.mask_matrix(steps.size()))}});
  }
  steps.add(WarpStep{warp}, output);
}

// The parameters of torchvision's `affine`. Angles are in degrees.
struct AffineParameters {
  std::optional<Point> centre{};
  double angle = 0;
  Point translate{};
  double scale = 1;
  Point shear{};

  PlacedWarp placed(Size image, const WarpStyle& style) const {
    return {style.with(matrix(style.pivot(centre, image), style.reference.library)), image};
  }

  Matrix mask_matrix(Size image) const { return placed(image, kMaskStyle).warp.matrix; }

  Matrix matrix(Point pivot, Library library) const {
    const double turn = radians(angle), slope = std::tan(radians(shear.x));
    const double slant = radians(shear.y);
    const double cosine = std::cos(turn - slant), sine = std::sin(turn - slant);
    const double a = cosine / std::cos(slant), c = sine / std::cos(slant);
    const double x = pivot.x + translate.x, y = pivot.y + translate.y;
    if (library == Library::kV2) {
      const double b = -(a * slope + std::sin(turn)), d = std::cos(turn) - c * slope;
      Matrix m{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
      m[2] = pivot.x - m[0] * x - m[1] * y;
      m[5] = pivot.y - m[3] * x - m[4] * y;
      return m;
    }
    const double b = -cosine * slope / std::cos(slant) - std::sin(turn);
    const double d = -sine * slope / std::cos(slant) + std::cos(turn);
    Matrix m{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
    m[2] = m[0] * -x + m[1] * -y + pivot.x;
    m[5] = m[3] * -x + m[4] * -y + pivot.y;
    return m;
  }
};

// The parameters of torchvision's `rotate`, which for a PIL image are Pillow's.
struct Rotation {
  double degrees;
  bool expand = false;
  std::optional<Point> centre{};

  PlacedWarp placed(Size image, const WarpStyle& style) const {
    const auto [library, tensor, single_channel] = style.reference;
    if (tensor && library == Library::kV1) return of_tensor(image, degrees, style);
    const double angle = within_one_turn(degrees);
    if (const auto turned = quarter_turns(image, angle)) return *turned;
    if (tensor) return of_tensor(image, angle, style);
    const double cosine = to_15_decimals(std::cos(-radians(angle)));
    const double sine = to_15_decimals(std::sin(-radians(angle)));
    const Point pivot = style.pivot(centre, image);
    Matrix m{cosine, sine, 0, -sine, cosine, 0};
    const Point origin = map_point(m, -pivot.x, -pivot.y);
    m[2] = origin.x + pivot.x;
    m[5] = origin.y + pivot.y;
    const Size output = expand ? expand_to_fit(image, m) : image;
    return {style.with(m), output};
  }

  Matrix mask_matrix(Size image) const {
    return of_tensor(image, within_one_turn(degrees), kMaskStyle).warp.matrix;
  }

  // Returns nothing unless this is one of the turns that Pillow and v2 do by copying pixels.
  std::optional<PlacedWarp> quarter_turns(Size image, double angle) const {
    const double w = image.width, h = image.height;
    const auto copy = [](Matrix m, Size size) {
      return PlacedWarp{{m, Filter::kNearest, {}}, size};
    };
    if (centre) return std::nullopt;
    if (angle == 0) return copy({1, 0, 0, 0, 1, 0}, image);
    if (angle == 180) return copy({-1, 0, w, 0, -1, h}, image);
    if (!expand && w != h) return std::nullopt;
    if (angle == 90) return copy({0, -1, w, 1, 0, 0}, image.transposed());
    if (angle == 270) return copy({0, 1, 0, -1, 0, h}, image.transposed());
    return std::nullopt;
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

  PlacedWarp of_tensor(Size image, double angle, const WarpStyle& style) const {
    const Warp warp = AffineParameters{centre, -angle}.placed(image, style).warp;
    if (!expand) return {warp, image};
    // torchvision maps the corners in floats, and drops all but four decimals before it rounds.
    const auto truncated = [&](float value) {
      const bool is_v1 = style.reference.library == Library::kV1;
      return std::trunc(is_v1 ? value / 1e-4f : value * 1e4f) * 1e-4f;
    };
    const auto side = [&](const double* row, int pixels) {
      const float reach = std::abs(0.5f * image.width * float(row[0])) +
                          std::abs(0.5f * image.height * float(row[1]));
      const float shift = float(row[2]), half = 0.5f * pixels;
      return round_to_int(std::ceil(truncated(reach + shift + half)) -
                          std::floor(truncated(-reach + shift + half)));
    };
    return {warp, {side(&warp.matrix[0], image.width), side(&warp.matrix[3], image.height)}};
  }
};

constexpr Traits kFixedWarp{.moves_pixels = true, .warps = true, .warps_image_only = true};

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

  Traits traits() const {
    return orientation().transposed ? kFixedWarp : Traits{.moves_pixels = true};
  }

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
  void draw(StepBuilder& steps) const { add_warp(steps, {{matrix, filter, fill}, size}); }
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
    add_warp(steps, Rotation{degrees, expand, centre}.placed(steps.size(), {filter, fill, {}}));
  }
};

struct RandomRotation {
  Interval degrees;
  bool expand;
  std::optional<Point> centre;
  WarpStyle style;
  STOKER_FIELDS(RandomRotation, degrees, expand, centre, style)

  Traits traits() const { return style.traits(); }
  MaybeSize output_size(MaybeSize input) const { return expand ? std::nullopt : input; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const double angle = uniform_float(degrees, random);
    if (steps.is_tracing()) steps.trace(kName, {{"angle", angle}});
    add_named_warp(steps, Rotation{angle, expand, centre}, style, "rotate",
                   {{"angle", angle}, {"expand", expand}, {"center", traced(centre)}});
  }
};

struct RandomAffine {
  Interval degrees;
  Point translate;  // The largest shift, as fractions of the sides.
  Interval scale, shear_x, shear_y;
  std::optional<Point> centre;
  WarpStyle style;
  STOKER_FIELDS(RandomAffine, degrees, translate, scale, shear_x, shear_y, centre, style)

  Traits traits() const { return style.traits(); }

  void draw(StepBuilder& steps) const {
    const Size image = steps.size();
    Random random = steps.next_random();
    const auto shift = [&](double most) { return round_to_int(random.uniform(-most, most)); };
    const double angle = uniform_float(degrees, random);
    const int across = shift(translate.x * image.width);
    const int down = shift(translate.y * image.height);
    const double factor = uniform_float(scale, random);
    const Point shear{uniform_float(shear_x, random), uniform_float(shear_y, random)};
    TraceValue::Fields arguments{{"angle", angle},
                                 {"translate", TraceValue::List{across, down}},
                                 {"scale", factor},
                                 {"shear", traced(shear)}};
    if (steps.is_tracing()) steps.trace(kName, arguments);
    arguments.emplace_back("center", traced(centre));
    const AffineParameters drawn{centre, angle, {double(across), double(down)}, factor, shear};
    add_named_warp(steps, drawn, style, "affine", std::move(arguments));
  }
};

}  // namespace stoker::ops
