#pragma once

#include <vector>

#include "boxes/corners.h"
#include "ops/op.h"
#include "pixels/output.h"

namespace stoker {

// One image that is made from each sample.
struct View {
  Ops ops;
  std::shared_ptr<const OutputFormat> output;
};

// What to do to every image. The shared ops run once, and each view goes on from their result.
struct Plan {
  Ops shared;
  std::vector<View> views;
};

// Identifies a sample's random draws. Nothing else goes into them except the size of the image.
struct SampleKey {
  uint64_t seed;
  uint64_t epoch;
  uint64_t position;  // The sample's place in the epoch's order.
  // Its place in the batch matters only to ops with the trait `needs_batch_slot`.
  int slot = 0;
  int batch_size = 1;
  // Its boxes matter only to ops with the trait `reads_boxes`. Null means that it has none.
  const SampleBoxes* boxes = nullptr;
};

}  // namespace stoker
