#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "base/geometry.h"
#include "pixels/output.h"
#include "pixels/taps.h"

// What to do to every image. These mirror the ops in stoker/ops/geometry.py.

namespace stoker::ops {

struct RandomResizedCrop {
  Size size;
  double min_scale, max_scale;
  double min_ratio, max_ratio;
  Filter filter;
};

struct Resize {
  Size size;
  Filter filter;
};

// Keeps the aspect ratio. With no `side`, the longer side becomes `max_side`.
struct ResizeShorterSide {
  std::optional<int> side;
  std::optional<int> max_side;
  Filter filter;
};

struct CenterCrop {
  Size size;
};

struct RandomFlip {
  bool horizontal;
  double probability;
};

using Op = std::variant<RandomResizedCrop, Resize, ResizeShorterSide, CenterCrop, RandomFlip>;

}  // namespace stoker::ops

namespace stoker {

struct Plan {
  std::vector<ops::Op> ops;
  OutputFormat output;
};

}  // namespace stoker
