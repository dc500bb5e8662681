#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "plan/ops.h"

// What to do to one image, once the draws are made and the sizes are known.

namespace stoker {

namespace steps {

// Whatever lies outside the image is black.
struct Crop {
  Box box;
};

struct Resize {
  Size size;
  Filter filter;
};

struct Flip {
  bool horizontal;
};

}  // namespace steps

struct Step {
  std::variant<steps::Crop, steps::Resize, steps::Flip> action;
  size_t op;  // which op of the plan it comes from
  Size input;
  Size output;
};

// Identifies a sample's draws. Nothing else goes into them but the size of the image.
struct SampleKey {
  uint64_t seed;
  uint64_t epoch;
  uint64_t position;  // in the epoch's order
};

// The one implementation of the random draws, for pixels and for traces alike.
// Throws std::invalid_argument if an op would leave no pixels.
void draw_steps(std::span<const ops::Op> ops, SampleKey key, Size image, std::vector<Step>& steps);

}  // namespace stoker
