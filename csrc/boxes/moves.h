#pragma once

#include <span>
#include <vector>

#include "base/geometry.h"

namespace stoker {

struct Corners {
  float left, top, right, bottom;
};

// What a crop, a pad, a resize or a flip does to the coordinates in an image.
struct Move {
  enum Kind { kCrop, kResize, kMirror, kUpsideDown };

  Kind kind;
  size_t op;  // the number of the outermost op that it is part of
  Size input;
  Box output;  // for a crop or a pad, in the input's coordinates
};
using Moves = std::vector<Move>;

// With the arithmetic of torchvision's v2. If it `clamps`, a crop or a pad cuts boxes off.
void move_boxes(const Move& move, bool clamps, std::span<Corners> boxes);

}  // namespace stoker
