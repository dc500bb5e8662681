#include "draws/matrices.h"

#include <cmath>
#include <numbers>

namespace stoker {
namespace {

double radians(double degrees) { return degrees * (std::numbers::pi / 180); }

// Python's `degrees % 360`.
double within_one_turn(double degrees) {
  const double rest = std::fmod(degrees, 360);
  return rest < 0 ? rest + 360 : rest;
}

// Python's round(value, 15). The product is rounded too, so its exact error settles close calls.
double to_15_decimals(double value) {
  const double rounded = std::nearbyint(value * 1e15), error = std::fma(value, 1e15, -rounded);
  return (rounded + (error > 0.5) - (error < -0.5)) / 1e15;
}

ops::Point mapped(const Matrix& m, double x, double y) {
  return {m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]};
}

// The turns that Pillow does by copying pixels.
std::optional<SizedWarp> quarter_turns(Size image, double angle, bool expand) {
  const double w = image.width, h = image.height;
  const auto copy = [](Matrix m, Size size) { return SizedWarp{{m, Filter::kNearest, {}}, size}; };
  if (angle == 0) return copy({1, 0, 0, 0, 1, 0}, image);
  if (angle == 180) return copy({-1, 0, w, 0, -1, h}, image);
  if (!expand && w != h) return std::nullopt;
  if (angle == 90) return copy({0, -1, w, 1, 0, 0}, image.transposed());
  if (angle == 270) return copy({0, 1, 0, -1, 0, h}, image.transposed());
  return std::nullopt;
}

// Grows the output to hold all four corners.
Size expand_to_fit(Size image, Matrix& m) {
  const double w = image.width, h = image.height;
  const ops::Point a = mapped(m, 0, 0), b = mapped(m, w, 0), c = mapped(m, w, h),
                   d = mapped(m, 0, h);
  const auto [left, right] = std::minmax({a.x, b.x, c.x, d.x});
  const auto [top, bottom] = std::minmax({a.y, b.y, c.y, d.y});
  const double width = std::ceil(right) - std::floor(left),
               height = std::ceil(bottom) - std::floor(top);
  const ops::Point origin = mapped(m, -(width - w) / 2, -(height - h) / 2);
  m[2] = origin.x;
  m[5] = origin.y;
  return {static_cast<int>(width), static_cast<int>(height)};
}

Matrix timm_matrix(Effect effect, double value) {
  if (effect == Effect::kShearX) return {1, value, 0, 0, 1, 0};
  if (effect == Effect::kShearY) return {1, 0, 0, value, 1, 0};
  if (effect == Effect::kTranslateX) return {1, 0, value, 0, 1, 0};
  return {1, 0, 0, 0, 1, value};
}

Matrix torchvision_matrix(Effect effect, double value, ops::Dialect dialect, Size image) {
  // A tensor's origin is its centre, and a PIL image's its corner.
  const ops::Point half{image.width * 0.5, image.height * 0.5};
  const ops::Point corner = dialect.tensor ? ops::Point{-half.x, -half.y} : ops::Point{};
  const ops::Point centre = dialect.tensor ? ops::Point{} : half;
  const double slant = std::atan(value) * (180 / std::numbers::pi);
  Affine affine{.centre = effect == Effect::kShearX || effect == Effect::kShearY ? corner : centre};
  if (effect == Effect::kShearX) affine.shear.x = slant;
  if (effect == Effect::kShearY) affine.shear.y = slant;
  if (effect == Effect::kTranslateX) affine.translate.x = value;
  if (effect == Effect::kTranslateY) affine.translate.y = value;
  if (effect == Effect::kRotate)
    affine.angle = -(dialect.library == ops::Library::kV2 ? within_one_turn(value) : value);
  return affine.matrix(dialect.library);
}

}  // namespace

Matrix Affine::matrix(ops::Library library) const {
  const double turn = radians(angle), slope = std::tan(radians(shear.x)), slant = radians(shear.y);
  const double cosine = std::cos(turn - slant), sine = std::sin(turn - slant);
  const double a = cosine / std::cos(slant), c = sine / std::cos(slant);
  const double x = centre.x + translate.x, y = centre.y + translate.y;
  if (library == ops::Library::kV2) {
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

SizedWarp rotation(Size image, double degrees, Filter filter, bool expand,
                   std::optional<ops::Point> centre, std::optional<Colour> fill) {
  const double angle = within_one_turn(degrees);
  if (const auto exact = centre ? std::nullopt : quarter_turns(image, angle, expand)) return *exact;
  const double cosine = to_15_decimals(std::cos(-radians(angle)));
  const double sine = to_15_decimals(std::sin(-radians(angle)));
  const ops::Point pivot = centre.value_or(ops::Point{image.width / 2., image.height / 2.});
  Matrix m{cosine, sine, 0, -sine, cosine, 0};
  const ops::Point origin = mapped(m, -pivot.x, -pivot.y);
  m[2] = origin.x + pivot.x;
  m[5] = origin.y + pivot.y;
  const Size output = expand ? expand_to_fit(image, m) : image;
  return {{m, filter, fill}, output};
}

Warp policy_warp(const ops::Augmentation& op, double value, Filter filter, Size image) {
  if (op.effect == Effect::kRotate && !op.dialect.tensor)
    return rotation(image, value, filter, false, std::nullopt, op.fill).warp;
  const Matrix matrix = op.dialect.library == ops::Library::kTimm
                            ? timm_matrix(op.effect, value)
                            : torchvision_matrix(op.effect, value, op.dialect, image);
  return {matrix, filter, op.fill, op.dialect.arithmetic()};
}

}  // namespace stoker
