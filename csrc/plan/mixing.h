#pragma once

#include <optional>
#include <vector>

#include "base/random.h"
#include "pixels/mixer.h"
#include "plan/plan.h"

namespace stoker {

// Whether one draw serves the whole batch, a pair of images, or a single image.
enum class MixMode { kBatch, kPair, kElement };
STOKER_ENUM_NAMES(MixMode, "batch", "pair", "elem")

// MixUp, or if it cuts, CutMix.
struct MixMethod {
  bool cuts;
  double alpha;  // The parameter of the beta distribution of an image's own share.
  STOKER_FIELDS(MixMethod, cuts, alpha)
};

// How the images of a batch are mixed with each other.
struct Mix {
  std::vector<MixMethod> methods;
  std::vector<double> weights;
  double probability;
  MixMode mode;
  Library library;  // timm's partner is from the batch's other end, and v2's is the image before.
  std::optional<Interval> cut_sides;  // Fractions of the sides. If none, they follow the share.
  bool corrects_share;                // The share becomes what a cut really leaves.
  STOKER_FIELDS(Mix, methods, weights, probability, mode, library, cut_sides, corrects_share)
};

// Returns one blend for each sample of the batch that starts at `first`.
std::vector<Blend> draw_blends(const Mix& mix, SampleKey first, Size image);

}  // namespace stoker
