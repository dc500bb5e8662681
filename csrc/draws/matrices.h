#pragma once

#include "pixels/warp.h"
#include "plan/ops.h"

// The matrices of affine transforms, each worked out in the order of its original: a last bit can
// decide which way a pixel is truncated.

namespace stoker {

// The parameters of torchvision's `affine`. Angles are in degrees.
struct Affine {
  ops::Point centre{};
  double angle = 0;
  ops::Point translate{};
  double scale = 1;
  ops::Point shear{};

  Matrix matrix(ops::Library library) const;
};

struct SizedWarp {
  Warp warp;
  Size output;
};

// Pillow's `rotate`.
SizedWarp rotation(Size image, double degrees, Filter filter, bool expand,
                   std::optional<ops::Point> centre, std::optional<Colour> fill);

// A policy's rotation, shear or shift, which keeps the size.
Warp policy_warp(const ops::Augmentation& op, double value, Filter filter, Size image);

}  // namespace stoker
