#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/geometry.h"
#include "boxes/corners.h"

namespace stoker {

// torchvision's box_iou and Matcher in one, with the same roundings and so the same ties.
//
// Neighbouring anchors are taken in groups. Most groups touch no box, or have anchors of quite the
// wrong size for it, and are passed over.
class Matcher {
 public:
  struct Rule {
    float high, low;
    bool keeps_best;  // A box also gets the anchors that fit it best, however badly.
  };

  // Each anchor must have an area.
  explicit Matcher(std::span<const Corners> anchors);

  size_t size() const { return size_; }

  // For each anchor: the number of its box, -1 below the low threshold, or -2 between the two.
  void match(std::span<const Corners> boxes, Rule rule, std::span<int64_t> to) const;

 private:
  static constexpr size_t kGroup = 32;

  struct Group {
    float left[kGroup], top[kGroup], right[kGroup], bottom[kGroup], area[kGroup];
  };
  struct Bounds {
    Corners hull;
    float least_area, most_area;
  };
  struct Best {
    float overlap = 0;
    std::vector<size_t> anchors;
  };

  static void overlaps(const Group& group, Corners box, float* __restrict to);
  float most_overlap(size_t group, Corners box) const;
  void match_group(size_t group, std::span<const Corners> boxes, Rule rule, std::span<Best> bests,
                   std::span<int64_t> to) const;
  int64_t closest_box(size_t anchor, std::span<const Corners> boxes) const;

  size_t size_;
  std::vector<Group> groups_;
  std::vector<Bounds> bounds_;
};

}  // namespace stoker
