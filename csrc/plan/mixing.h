#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/random.h"
#include "pixels/output.h"
#include "plan/plan.h"
#include "simd/kernels.h"

namespace stoker {

// How one image of a batch is mixed with another.
struct Blend {
  int partner = 0;
  double share = 1;          // of the image itself
  std::optional<Box> box{};  // If there is one, it is copied from the partner, and no sum is taken.
};

// Mixes a batch in place. Each image must be the partner of exactly one.
void mix_batch(const Kernels& kernels, std::span<const Blend> blends, Layout layout, ItemType type,
               std::span<uint8_t> images);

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
