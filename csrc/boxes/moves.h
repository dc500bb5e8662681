#pragma once

#include <span>
#include <vector>

#include "pixels/border.h"
#include "pixels/warp.h"

namespace stoker {

struct Corners {
  float left, top, right, bottom;
};

// What a crop, a pad, a resize, a flip or a warp does to the coordinates in an image.
struct Move {
  enum Kind { kCrop, kResize, kMirror, kUpsideDown, kWarp };

  Kind kind;
  size_t op;  // the number of the outermost op that it is part of
  Size input;
  Box output;    // for a crop or a pad, in the input's coordinates
  Box pixels{};  // The box that a crop takes from the pixels, which v2 may round differently.
  Padding border = Padding::kConstant;
  Warp warp{};  // A resize sets only the filter.
};
using Moves = std::vector<Move>;

// With the arithmetic of torchvision's v2. If it `clamps`, a crop or a pad cuts boxes off.
void move_boxes(const Move& move, bool clamps, std::span<Corners> boxes);

}  // namespace stoker
