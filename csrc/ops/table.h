#pragma once

#include <variant>

#include "ops/blur.h"
#include "ops/colour.h"
#include "ops/containers.h"
#include "ops/crops.h"
#include "ops/erasing.h"
#include "ops/policies.h"
#include "ops/resizes.h"
#include "ops/warps.h"

namespace stoker {
namespace ops {

// The list of all ops. Each becomes a class of the same name in stoker._core.ops.
using Table = std::variant<
    // blur.h
    GaussianBlur, Convolve,
    // colour.h
    Adjust, ColorJitter, PointTable,
    // containers.h
    RandomApply, RandomChoice, RandomOrder,
    // crops.h
    Crop, CenterCrop, CornerCrop, Pad, RandomCrop, RandomCropOrPad, Flip,
    // erasing.h
    RandomErasing, Cutout,
    // policies.h
    RandAugment, AutoAugment, AugMix,
    // resizes.h
    Resize, ResizeBox, ResizeShorterSide, RandomResizedCrop, ResizeKeepRatio, ResizeToSequence,
    // warps.h
    Transpose, Affine, Rotate, RandomRotation, RandomAffine>;

}  // namespace ops

struct Op::Value {
  ops::Table op;
};

template <class T>
Op make_op(T op) {
  return Op(std::make_shared<const Op::Value>(Op::Value{std::move(op)}));
}

}  // namespace stoker
