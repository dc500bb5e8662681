#pragma once

#include "boxes/corners.h"
#include "ops/crops.h"

// The crop of SSD, whose draw depends on the sample's boxes.

namespace stoker::ops {

// Returns where the sample's boxes lie after the steps so far, in v2's arithmetic. The planner lets
// only crops, pads, resizes and flips come before an op that reads boxes.
inline std::vector<Corners> current_boxes(StepBuilder& steps) {
  if (!steps.boxes()) return {};
  std::vector<Corners> boxes = steps.boxes()->corners;
  for (const Move& move : steps.moves()) {
    const std::string_view kind = move.kind;
    const float width = move.output.width, height = move.output.height;
    if (kind == "resize") {
      const float x = double{width} / move.input.width, y = double{height} / move.input.height;
      for (Corners& b : boxes) b = {b.left * x, b.top * y, b.right * x, b.bottom * y};
    } else if (kind == "flip" && move.detail<bool>("horizontal")) {
      for (Corners& b : boxes) b = {width - b.right, b.top, width - b.left, b.bottom};
    } else if (kind == "flip") {
      for (Corners& b : boxes) b = {b.left, height - b.bottom, b.right, height - b.top};
    } else if (kind == "crop") {
      const auto shifted = [&](float value, int origin, float side) {
        return steps.boxes()->clamped ? std::clamp(value - origin, 0.f, side) : value - origin;
      };
      const int left = move.detail<int>("box_left"), top = move.detail<int>("box_top");
      for (Corners& b : boxes) {
        b = {shifted(b.left, left, width), shifted(b.top, top, height),
             shifted(b.right, left, width), shifted(b.bottom, top, height)};
      }
    } else {
      steps.refuse("a crop cannot be drawn for boxes that have been warped with");
    }
  }
  return boxes;
}

inline bool has_centre_in(Corners box, Box crop) {
  const float x = 0.5f * (box.left + box.right), y = 0.5f * (box.top + box.bottom);
  return crop.x.begin < x && x < crop.x.end && crop.y.begin < y && y < crop.y.end;
}

inline float intersection_over_union(Corners box, Box crop) {
  const auto shared = [](float begin, float end, Range range) {
    return std::max(0.f, std::min<float>(end, range.end) - std::max<float>(begin, range.begin));
  };
  const float common = shared(box.left, box.right, crop.x) * shared(box.top, box.bottom, crop.y);
  const float area = (box.right - box.left) * (box.bottom - box.top);
  return common / (area + float(crop.x.size()) * float(crop.y.size()) - common);
}

// torchvision's op of this name. The boxes whose centres are outside the crop become all zeros.
struct RandomIoUCrop {
  Interval scale, aspect;
  std::vector<double> overlaps;  // One is drawn, and some box must reach it. From 1 on, no crop.
  int trials;                    // After this many crops have failed, another overlap is drawn.
  STOKER_FIELDS(RandomIoUCrop, scale, aspect, overlaps, trials)

  Traits traits() const { return {.is_random = true, .moves_pixels = true, .reads_boxes = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const std::vector<Corners> boxes = current_boxes(steps);
    const std::optional<Box> crop = find_crop(steps.size(), boxes, random);
    if (!crop) {
      if (steps.is_tracing()) steps.trace(kName, {});
      return;
    }
    TraceValue::List is_within;
    for (const Corners& box : boxes) is_within.push_back(has_centre_in(box, *crop));
    if (steps.is_tracing()) {
      TraceValue::Fields drawn = TraceValue::box(*crop);
      drawn.emplace_back("is_within_crop_area", is_within);
      steps.trace(kName, drawn);
    }
    add_crop(steps, *crop);
    steps.moves().back().details.emplace_back("keeps_boxes", is_within);
  }

  std::optional<Box> find_crop(Size image, std::span<const Corners> boxes, Random& random) const {
    // Where no crop can succeed and no overlap is 1, torchvision would go on for ever.
    constexpr int kMostRounds = 1000;
    for (int round = 0; round < kMostRounds && !boxes.empty(); ++round) {
      const double overlap = choice(overlaps, random);
      if (overlap >= 1) break;
      for (int trial = 0; trial < trials; ++trial) {
        const std::optional<Box> crop = random_crop(image, random);
        const auto fits = [&](Corners box) {
          return has_centre_in(box, *crop) && intersection_over_union(box, *crop) >= overlap;
        };
        if (crop && std::ranges::any_of(boxes, fits)) return crop;
      }
    }
    return std::nullopt;
  }

  // Returns nothing if the crop is empty, or too wide or too tall.
  std::optional<Box> random_crop(Size image, Random& random) const {
    const int width = int(image.width * random.uniform(scale.low, scale.high));
    const int height = int(image.height * random.uniform(scale.low, scale.high));
    if (width == 0 || height == 0) return std::nullopt;
    const double ratio = double(width) / height;
    if (ratio < aspect.low || ratio > aspect.high) return std::nullopt;
    const int left = int((image.width - width) * random.uniform());
    const int top = int((image.height - height) * random.uniform());
    return Box::at(left, top, {width, height});
  }
};

}  // namespace stoker::ops
