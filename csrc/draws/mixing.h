#pragma once

#include <optional>
#include <vector>

#include "draws/draws.h"
#include "pixels/mixer.h"

namespace stoker {

// MixUp and CutMix. This mirrors Mix in stoker/native/mixing.py, which describes the fields.
struct Mix {
  enum Mode { kBatch, kPair, kElement };

  struct Method {
    bool cuts;
    double alpha;
  };

  std::vector<Method> methods;
  std::vector<double> weights;
  double probability;
  Mode mode;
  ops::Library library;
  std::optional<Interval> cut_sides;
  bool corrects_share;
};

// One blend for each sample of the batch that starts at `first`.
std::vector<Blend> draw_blends(const Mix& mix, SampleKey first, Size image);

}  // namespace stoker
