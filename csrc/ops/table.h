#pragma once

#include <variant>

#include "ops/blur.h"
#include "ops/channels.h"
#include "ops/colour.h"
#include "ops/containers.h"
#include "ops/crops.h"
#include "ops/erasing.h"
#include "ops/iou_crop.h"
#include "ops/perspective.h"
#include "ops/policies.h"
#include "ops/resizes.h"
#include "ops/warps.h"

namespace stoker {
namespace ops {

// The list of all ops. Each becomes a class of the same name in stoker._core.ops.
using Table = std::variant<
    // blur.h
    BoxBlur, GaussianBlur, Convolve,
    // channels.h
    RandomChannelPermutation,
    // colour.h
    Adjust, ColorJitter, RandomPhotometricDistort, PointTable,
    // containers.h
    RandomApply, RandomChoice, RandomOrder,
    // crops.h
    Crop, CenterCrop, CornerCrop, Pad, RandomCrop, RandomCropOrPad, RandomZoomOut, Flip,
    // erasing.h
    RandomErasing, Cutout,
    // iou_crop.h
    RandomIoUCrop,
    // perspective.h
    RandomPerspective,
    // policies.h
    RandAugment, AutoAugment, AugMix,
    // resizes.h
    Resize, ResizeBox, ResizeShorterSide, RandomResize, RandomShortestSize, ScaleJitter,
    RandomResizedCrop, ResizeKeepRatio, ResizeToBucket, ResizeToSequence,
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
