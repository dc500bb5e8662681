#include "boxes/matcher.h"

#include <cmath>
#include <stdexcept>

#include "base/buffer.h"

namespace stoker {
namespace {

constexpr int64_t kBelowLow = -1, kBetween = -2;

// Far more than rounding can add to an overlap.
constexpr float kSlack = 1.001f;

float area_of(Corners box) { return (box.right - box.left) * (box.bottom - box.top); }

float shared_area(Corners a, Corners b) {
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  return std::max(width, 0.f) * std::max(height, 0.f);
}

float overlap(Corners box, Corners anchor, float anchor_area) {
  const float shared = shared_area(box, anchor);
  return shared / (area_of(box) + anchor_area - shared);
}

Corners hull_of(Corners a, Corners b) {
  return {std::min(a.left, b.left), std::min(a.top, b.top), std::max(a.right, b.right),
          std::max(a.bottom, b.bottom)};
}

}  // namespace

// The last group is filled up with copies of the last anchor.
Matcher::Matcher(std::span<const Corners> anchors)
    : size_(anchors.size()), groups_(divide_up(size_, kGroup)), bounds_(groups_.size()) {
  for (size_t at = 0; at < groups_.size() * kGroup; ++at) {
    const Corners anchor = anchors[std::min(at, size_ - 1)];
    const float area = area_of(anchor);
    if (!(anchor.right > anchor.left && area > 0 && std::isfinite(area)))
      throw std::invalid_argument("each anchor needs a width and a height");
    Group& group = groups_[at / kGroup];
    const size_t i = at % kGroup;
    group.left[i] = anchor.left, group.top[i] = anchor.top;
    group.right[i] = anchor.right, group.bottom[i] = anchor.bottom;
    group.area[i] = area;
    Bounds& bounds = bounds_[at / kGroup];
    bounds = i == 0 ? Bounds{anchor, area, area}
                    : Bounds{hull_of(bounds.hull, anchor), std::min(bounds.least_area, area),
                             std::max(bounds.most_area, area)};
  }
}

void Matcher::overlaps(const Group& group, Corners box, float* __restrict to) {
  for (size_t i = 0; i < kGroup; ++i) {
    const Corners anchor{group.left[i], group.top[i], group.right[i], group.bottom[i]};
    to[i] = overlap(box, anchor, group.area[i]);
  }
}

// No anchor of the group overlaps the box more than this.
float Matcher::most_overlap(size_t group, Corners box) const {
  const Bounds& bounds = bounds_[group];
  const float shared = std::min(shared_area(bounds.hull, box), bounds.most_area);
  return shared > 0 ? kSlack * shared / std::max(area_of(box), bounds.least_area) : 0;
}

void Matcher::match_group(size_t group, std::span<const Corners> boxes, Rule rule,
                          std::span<Best> bests, std::span<int64_t> to) const {
  float highest[kGroup] = {}, own[kGroup];
  int32_t closest[kGroup] = {};
  bool may_match = false;
  for (int32_t box = 0; box < int32_t(boxes.size()); ++box) {
    Best& best = bests[box];
    const float most = most_overlap(group, boxes[box]);
    if (most == 0 || (most < rule.low && most < best.overlap)) continue;
    overlaps(groups_[group], boxes[box], own);
    may_match |= most >= rule.low;
    for (size_t i = 0; i < kGroup; ++i) {
      closest[i] = own[i] > highest[i] ? box : closest[i];
      highest[i] = std::max(highest[i], own[i]);
    }
    for (size_t i = 0; i < to.size() && most >= best.overlap; ++i) {
      if (own[i] < best.overlap || own[i] == 0) continue;
      if (own[i] > best.overlap) best.anchors.clear();
      best.overlap = own[i];
      best.anchors.push_back(group * kGroup + i);
    }
  }
  if (!may_match) return void(std::ranges::fill(to, kBelowLow));
  for (size_t i = 0; i < to.size(); ++i)
    to[i] = highest[i] < rule.low ? kBelowLow : highest[i] < rule.high ? kBetween : closest[i];
}

// The first, of several that overlap it equally.
int64_t Matcher::closest_box(size_t anchor, std::span<const Corners> boxes) const {
  const Group& group = groups_[anchor / kGroup];
  const size_t i = anchor % kGroup;
  const Corners corners{group.left[i], group.top[i], group.right[i], group.bottom[i]};
  const auto own = [&](Corners box) { return overlap(box, corners, group.area[i]); };
  return std::ranges::max_element(boxes, {}, own) - boxes.begin();
}

void Matcher::match(std::span<const Corners> boxes, Rule rule, std::span<int64_t> to) const {
  if (to.size() != size_) throw std::invalid_argument("each anchor needs a result");
  if (boxes.empty()) return void(std::ranges::fill(to, kBelowLow));
  std::vector<Best> bests(boxes.size());
  for (size_t group = 0; group < groups_.size(); ++group) {
    const size_t first = group * kGroup;
    match_group(group, boxes, rule, bests, to.subspan(first, std::min(kGroup, size_ - first)));
  }
  if (!rule.keeps_best) return;
  // For a box that no anchor touches, such as one with no area, all of them tie.
  if (std::ranges::any_of(bests, [](const Best& best) { return best.anchors.empty(); })) {
    for (size_t anchor = 0; anchor < size_; ++anchor) to[anchor] = closest_box(anchor, boxes);
    return;
  }
  for (const Best& best : bests) {
    for (size_t anchor : best.anchors) to[anchor] = closest_box(anchor, boxes);
  }
}

}  // namespace stoker
