#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "pixels/adjustment.h"
#include "pixels/taps.h"

namespace stoker {

// Maps an output point (x, y) to (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]) in the input.
using Matrix = std::array<double, 6>;

// An affine or a perspective transform. The origin is the top left corner, except that it is the
// centre for an affine transform of a tensor.
struct Warp {
  Matrix matrix;
  Filter filter;               // nearest, bilinear or, for Pillow, bicubic
  std::optional<Colour> fill;  // Black if none, though a tensor's edges then round differently.
  Arithmetic arithmetic = Arithmetic::kPillow;
  // A perspective divides what the matrix gives by tilt.x x + tilt.y y + 1.
  std::optional<Point> tilt{};

  // Whether every output row lies exactly on an input row, as in a horizontal shear or shift.
  bool keeps_rows() const {
    return matrix[3] == 0 && matrix[4] == 1 && matrix[5] == std::floor(matrix[5]);
  }

  Warp transposed() const {
    const Matrix& m = matrix;
    return {{m[4], m[3], m[5], m[1], m[0], m[2]}, filter, fill, arithmetic};
  }
};

// The warp kernels read this many pixels past each edge of their input.
constexpr int kWarpMargin = 2;

}  // namespace stoker
