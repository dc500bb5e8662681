#pragma once

#include <vector>

namespace stoker {

struct Corners {
  float left, top, right, bottom;

  bool operator==(const Corners&) const = default;
};

// The boxes of one sample, in its upright image, for the ops whose draws depend on them.
struct SampleBoxes {
  std::vector<Corners> corners;
  bool clamped;  // A crop or a pad cuts them off at the edges of its result.

  bool operator==(const SampleBoxes&) const = default;
};

}  // namespace stoker
