#pragma once

#include <cmath>

#include "ops/crops.h"
#include "ops/warps.h"
#include "pixels/resizer.h"

// Resizes, with or without a random crop before them.

namespace stoker::ops {

struct ResizeStep {
  ResizeAxis across, down;
  Filter filter;
  Resampling resampling;

  std::optional<Box> input_window(StepState& step) const {
    return step.scratch.get<Resizer>().prepare(*step.kernels, across, down, filter, resampling,
                                               step.output_window);
  }

  void apply(Canvas& canvas, StepState& step) const {
    canvas.set_pixels(step.scratch.get<Resizer>().run(canvas.rows(), canvas.clock()));
  }
};

inline void add_resize(StepBuilder& steps, Size to, Filter filter, Resampling resampling) {
  if (to == steps.size()) return;
  if (steps.is_recording_moves()) steps.record_move("resize", to, {{"filter", name_of(filter)}});
  const auto across = ResizeAxis::whole(steps.size().width, to.width);
  const auto down = ResizeAxis::whole(steps.size().height, to.height);
  steps.add(ResizeStep{across, down, filter, resampling}, to);
}

inline void trace_resize(StepBuilder& steps, Size to, Filter filter) {
  steps.trace("Resize", {{"size", TraceValue::List{to.height, to.width}},
                         {"interpolation", name_of(filter)}});
}

// Returns the largest centred box whose aspect ratio is in the range.
inline Box largest_centred_box(Interval ratio, Size image) {
  const double actual = static_cast<double>(image.width) / image.height;
  Size size = image;
  if (actual < ratio.low) {
    size.height = round_to_int(image.width / ratio.low);
  } else if (actual > ratio.high) {
    size.width = round_to_int(image.height * ratio.high);
  }
  return Box::at((image.width - size.width) / 2, (image.height - size.height) / 2, size);
}

// Draws the box of a RandomResizedCrop.
inline Box random_box(Interval scale, Interval ratios, Size image, Random& random) {
  constexpr int kAttempts = 10;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area =
        static_cast<double>(image.width) * image.height * random.uniform(scale.low, scale.high);
    const double ratio = log_uniform(ratios, random);
    const Size size{round_to_int(std::sqrt(area * ratio)), round_to_int(std::sqrt(area / ratio))};
    if (size.width > 0 && size.width <= image.width && size.height > 0 &&
        size.height <= image.height) {
      const int top = random.below(image.height - size.height + 1);
      const int left = random.below(image.width - size.width + 1);
      return Box::at(left, top, size);
    }
  }
  return largest_centred_box(ratios, image);
}

struct Resize {
  Size size;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(Resize, size, filter, resampling)

  Traits traits() const { return {.moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return size; }
  void draw(StepBuilder& steps) const { add_resize(steps, size, filter, resampling); }
};

// Pillow's `resize` with a `box`. Unlike after a crop, the filter takes in pixels beside the box.
struct ResizeBox {
  Size size;
  std::array<float, 4> box;  // Left, top, right and bottom.
  Filter filter;
  Resampling resampling;  // It must be one of Pillow's.
  STOKER_FIELDS(ResizeBox, size, box, filter, resampling)

  Traits traits() const { return kFixedWarp; }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    const auto [left, top, right, bottom] = box;
    const auto [width, height] = steps.size();
    if (resampling >= Resampling::kTorch) steps.refuse("only Pillow can resize a box of");
    if (!(left >= 0 && left < right && double{right} <= width) ||
        !(top >= 0 && top < bottom && double{bottom} <= height))
      steps.refuse("the box to resize is empty or reaches outside");
    const ResizeAxis across{width, size.width, left, right - left};
    const ResizeAxis down{height, size.height, top, bottom - top};
    if (!across.changes() && !down.changes()) return;
    record_warp(steps, {{across.scale(), 0, left, 0, down.scale(), top}, filter, {}}, size);
    steps.add(ResizeStep{across, down, filter, resampling}, size);
  }
};

// Keeps the aspect ratio. With no `side`, the longer side becomes `max_side`.
struct ResizeShorterSide {
  std::optional<int> side, max_side;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(ResizeShorterSide, side, max_side, filter, resampling)

  Traits traits() const { return {.moves_pixels = true}; }

  MaybeSize output_size(MaybeSize input) const {
    if (!input) return std::nullopt;
    const auto scaled = [](int length, int numerator, int denominator) {
      return round_to_int(std::floor(static_cast<double>(length) * numerator / denominator));
    };
    int shorter = std::min(input->width, input->height);
    int longer = std::max(input->width, input->height);
    if (side) {
      longer = scaled(*side, longer, shorter);
      shorter = *side;
    }
    if (max_side && (!side || longer > *max_side)) {
      shorter = scaled(*max_side, shorter, longer);
      longer = *max_side;
    }
    return input->width <= input->height ? Size{shorter, longer} : Size{longer, shorter};
  }

  void draw(StepBuilder& steps) const {
    add_resize(steps, *output_size(steps.size()), filter, resampling);
  }
};

// Keeps the aspect ratio, and gives the shorter side one of the lengths in `sides`.
struct RandomResize {
  Range sides;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(RandomResize, sides, filter, resampling)

  Traits traits() const { return {.is_random = true, .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    const int side = sides.begin + steps.next_random().below(sides.size());
    if (steps.is_tracing()) steps.trace(kName, {{"size", TraceValue::List{side}}});
    ResizeShorterSide{side, std::nullopt, filter, resampling}.draw(steps);
  }
};

// Multiplies both sides by `factor`, in its own precision, and rounds them down. The size is traced
// under `name`.
template <class Real>
void add_scaling(StepBuilder& steps, const char* name, Real factor, Filter filter,
                 Resampling resampling) {
  const auto scaled = [&](int side) { return round_to_int(std::floor(side * factor)); };
  const Size to{scaled(steps.size().width), scaled(steps.size().height)};
  if (steps.is_tracing()) steps.trace(name, {{"size", TraceValue::List{to.height, to.width}}});
  add_resize(steps, to, filter, resampling);
}

// Scales the shorter side to one of `sides`, or less if the longer one would exceed `max_side`.
struct RandomShortestSize {
  std::vector<int> sides;
  std::optional<int> max_side;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(RandomShortestSize, sides, max_side, filter, resampling)

  Traits traits() const { return {.is_random = sides.size() > 1, .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const auto [width, height] = steps.size();
    double factor = double(choice(sides, random)) / std::min(width, height);
    if (max_side) factor = std::min(factor, double(*max_side) / std::max(width, height));
    add_scaling(steps, kName, factor, filter, resampling);
  }
};

// Scales the image to fit inside `size`, times a random factor.
struct ScaleJitter {
  Size size;
  Interval scale;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(ScaleJitter, size, scale, filter, resampling)

  Traits traits() const { return {.is_random = true, .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    const double fit = std::min(double(size.height) / steps.size().height,
                                double(size.width) / steps.size().width);
    const double drawn = steps.next_random().uniform(scale.low, scale.high);
    // v2 multiplies in floats, which shows where a side comes out whole.
    add_scaling(steps, kName, float(fit) * float(drawn), filter, resampling);
  }
};

struct RandomResizedCrop {
  Size size;
  Interval scale, ratio;
  std::vector<Filter> filters;  // One of them is drawn for each image.
  Resampling resampling;
  STOKER_FIELDS(RandomResizedCrop, size, scale, ratio, filters, resampling)

  Traits traits() const { return {.is_random = true, .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const Box box = random_box(scale, ratio, steps.size(), random);
    const Filter filter = choice(filters, random);
    if (steps.is_tracing()) {
      TraceValue::Fields drawn = TraceValue::box(box);
      if (filters.size() > 1) drawn.emplace_back("interpolation", name_of(filter));
      steps.trace(kName, drawn);
    }
    add_crop(steps, box);
    add_resize(steps, size, filter, resampling);
  }
};

// timm's op of this name, which may also change the scale and the aspect ratio at random.
struct ResizeKeepRatio {
  Size size;
  double longest;  // From 0, for the image to cover `size`, to 1, for it to fit inside.
  std::vector<Filter> filters;
  double scale_probability;
  Interval scale;
  bool scales_area;
  double aspect_probability;
  Interval aspect;
  Resampling resampling;
  STOKER_FIELDS(ResizeKeepRatio, size, longest, filters, scale_probability, scale, scales_area,
                aspect_probability, aspect, resampling)

  bool is_random() const {
    return scale_probability > 0 || aspect_probability > 0 || filters.size() > 1;
  }

  Traits traits() const { return {.is_random = is_random(), .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    const Size image = steps.size();
    Random random = is_random() ? steps.next_random() : Random(0);
    const double down = double(image.height) / size.height;
    const double across = double(image.width) / size.width;
    const double ratio = std::max(down, across) * longest + std::min(down, across) * (1 - longest);
    double factor = 1, stretch = 1;
    if (random.chance(scale_probability)) {
      factor = random.uniform(scale.low, scale.high);
      if (scales_area) factor = 1 / std::sqrt(factor);
    }
    if (random.chance(aspect_probability)) stretch = std::sqrt(log_uniform(aspect, random));
    const Size to{round_to_int(image.width * (factor * stretch) / ratio),
                  round_to_int(image.height * (factor / stretch) / ratio)};
    const Filter filter = choice(filters, random);
    if (steps.is_tracing() && is_random()) trace_resize(steps, to, filter);
    add_resize(steps, to, filter, resampling);
  }
};

// Scales the image until it just covers `size`, and crops the rest. The loader replaces `size`
// by that of each batch's aspect bucket.
struct ResizeToBucket {
  Size size;
  bool random_crop;
  Filter filter;
  Resampling resampling;
  STOKER_FIELDS(ResizeToBucket, size, random_crop, filter, resampling)

  Traits traits() const { return {.is_random = random_crop, .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    const Size image = steps.size();
    const double ratio =
        std::min(double(image.height) / size.height, double(image.width) / size.width);
    const Size cover{round_to_int(image.width / ratio), round_to_int(image.height / ratio)};
    Random random = random_crop ? steps.next_random() : Random(0);
    const auto offset = [&](int spare) {
      return random_crop ? random.below(spare + 1) : round_to_int(spare / 2.0);
    };
    const int top = offset(cover.height - size.height);
    const Box box = Box::at(offset(cover.width - size.width), top, size);
    if (steps.is_tracing()) {
      TraceValue::Fields drawn = TraceValue::box(box);
      drawn.emplace_back("size", TraceValue::List{cover.height, cover.width});
      steps.trace(kName, drawn);
    }
    add_resize(steps, cover, filter, resampling);
    add_crop(steps, box);
  }
};

// timm's resize for NaFlex: as large as `max_patches` allows, perhaps after a random crop.
struct ResizeToSequence {
  Size patch;
  int max_patches;
  bool whole_patches;
  std::optional<double> max_ratio;
  std::vector<Filter> filters;
  std::optional<Interval> crop_scale;
  std::optional<Interval> crop_ratio;  // It is relative to the image's own aspect ratio.
  Resampling resampling;
  STOKER_FIELDS(ResizeToSequence, patch, max_patches, whole_patches, max_ratio, filters, crop_scale,
                crop_ratio, resampling)

  bool is_random() const { return crop_scale || filters.size() > 1; }

  Traits traits() const { return {.is_random = is_random(), .moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    Random random = is_random() ? steps.next_random() : Random(0);
    if (crop_scale && crop_ratio) {
      const double aspect = double(steps.size().width) / steps.size().height;
      const Interval ratio{aspect * crop_ratio->low, aspect * crop_ratio->high};
      const Box box = random_box(*crop_scale, ratio, steps.size(), random);
      if (steps.is_tracing()) steps.trace("Crop", TraceValue::box(box));
      add_crop(steps, box);
    }
    const Size to = largest_size(steps.size());
    const Filter filter = choice(filters, random);
    if (steps.is_tracing() && is_random()) trace_resize(steps, to, filter);
    add_resize(steps, to, filter, resampling);
  }

  // The bounds and the precision of this search are timm's, since they show in the result.
  Size largest_size(Size image) const {
    double low = 1e-5 / 10, high = 100;
    while (high - low >= 1e-5) {
      const double middle = (low + high) / 2;
      const Size size = scaled(image, middle);
      const int64_t patches = int64_t{size.width / patch.width} * (size.height / patch.height);
      (patches <= max_patches ? low : high) = middle;
    }
    return scaled(image, std::min(low, max_ratio.value_or(low)));
  }

  Size scaled(Size image, double scale) const {
    const auto side = [&](int pixels, int step) {
      const double exact = whole_patches ? step * std::ceil(pixels * scale / step) : pixels * scale;
      return std::max(round_to_int(std::floor(exact)), step);
    };
    return {side(image.width, patch.width), side(image.height, patch.height)};
  }
};

}  // namespace stoker::ops
