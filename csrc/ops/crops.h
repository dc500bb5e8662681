#pragma once

#include <cmath>
#include <string>

#include "plan/step_builder.h"

// Crops, pads and flips.

namespace stoker::ops {

// Takes a box from the image. Where the box reaches outside, it is padded.
struct CropStep {
  Box box;
  Border border;

  // Returns where a window of the output lies in the input.
  Box placed(Box window) const { return window.shifted(box.x.begin, box.y.begin); }

  std::optional<Box> input_window(StepState& step) const {
    const Box wanted = placed(step.output_window);
    return Box{border.sources(wanted.x, step.input.width),
               border.sources(wanted.y, step.input.height)};
  }

  void apply(Canvas& canvas, StepState& step) const {
    // The steps before made only the window, so a crop has nothing left to do unless it pads.
    const Box wanted = placed(step.output_window);
    if (wanted == step.input_window) return;
    const Image from = canvas.pixels_for(border.fill);
    canvas.kernels().crop_padded(from, {step.input, step.input_window, wanted, border},
                                 canvas.new_pixels(wanted.size()));
  }
};

struct FlipStep {
  bool horizontal;

  std::optional<Box> input_window(StepState& step) const {
    const auto [x, y] = step.output_window;
    return horizontal ? Box{x.mirrored(step.input.width), y}
                      : Box{x, y.mirrored(step.input.height)};
  }

  void apply(Canvas& canvas, StepState&) const {
    if (horizontal) return canvas.mirror();
    const Image from = canvas.pixels();
    copy_image(from.upside_down(), canvas.new_pixels(from.size));
  }
};

// `for_boxes` is the box by which torchvision shifts coordinates, if that is not `box`.
inline void add_crop(StepBuilder& steps, Box box, Border border = {},
                     std::optional<Box> for_boxes = {}) {
  if (steps.is_recording_moves()) {
    steps.record_move("crop", box.size(),
                      {{"top", box.y.begin},
                       {"left", box.x.begin},
                       {"box_top", for_boxes.value_or(box).y.begin},
                       {"box_left", for_boxes.value_or(box).x.begin},
                       {"border", name_of(border.mode)}});
  }
  if (box != Box::whole(steps.size())) steps.add(CropStep{box, border}, box.size());
}

// Left, top, right and bottom. Negative margins cut.
using Margins = std::array<int, 4>;

// As in Pillow, the image is cut before any of it is mirrored.
inline void add_padding(StepBuilder& steps, Margins margins, Border border) {
  const auto [left, top, right, bottom] = margins;
  Box box{{-left, steps.size().width + right}, {-top, steps.size().height + bottom}};
  if (border.mode != Padding::kConstant) {
    const Box kept = box.intersection(Box::whole(steps.size()));
    add_crop(steps, kept);
    box = box.within(kept);
  }
  add_crop(steps, box, border);
}

inline void require_room(const StepBuilder& steps, Size crop) {
  if (crop.width <= steps.size().width && crop.height <= steps.size().height) return;
  steps.refuse("a crop of " + std::to_string(crop.width) + " x " + std::to_string(crop.height) +
               " does not fit in");
}

inline Traits crop_traits(Border border, bool is_random = false) {
  return {.is_random = is_random,
          .moves_pixels = true,
          .repeats_border = border.mode != Padding::kConstant};
}

// Takes the given box, as Pillow's `crop` does. It may reach outside the image.
struct Crop {
  int top, left;
  Size size;
  Border border;
  STOKER_FIELDS(Crop, top, left, size, border)

  Traits traits() const { return crop_traits(border); }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    const auto [least, most] = std::minmax({top, left, size.width, size.height});
    if (least <= -kMaxSide || most >= kMaxSide) steps.refuse("the crop reaches too far outside");
    add_crop(steps, Box::at(left, top, size), border);
  }
};

// Takes the centre. An image that is too small is padded.
struct CenterCrop {
  Size size;
  Border border;
  STOKER_FIELDS(CenterCrop, size, border)

  Traits traits() const { return crop_traits(border); }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    const int across = steps.size().width - size.width, down = steps.size().height - size.height;
    const auto half = [](int spare) { return round_to_int(spare / 2.0); };
    // Padding puts the odd pixel after the image. For boxes, torchvision rounds to even there too.
    const auto offset = [&](int spare) { return spare < 0 ? spare / 2 : half(spare); };
    add_crop(steps, Box::at(offset(across), offset(down), size), border,
             Box::at(half(across), half(down), size));
  }
};

// Takes one of the four corners, for FiveCrop and TenCrop.
struct CornerCrop {
  Size size;
  bool right, bottom;
  STOKER_FIELDS(CornerCrop, size, right, bottom)

  Traits traits() const { return {.moves_pixels = true}; }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    require_room(steps, size);
    add_crop(steps, Box::at(right ? steps.size().width - size.width : 0,
                            bottom ? steps.size().height - size.height : 0, size));
  }
};

struct Pad {
  Margins margins;
  Border border;
  STOKER_FIELDS(Pad, margins, border)

  Traits traits() const { return crop_traits(border); }

  MaybeSize output_size(MaybeSize input) const {
    if (!input) return std::nullopt;
    const auto [left, top, right, bottom] = margins;
    return Size{input->width + left + right, input->height + top + bottom};
  }

  void draw(StepBuilder& steps) const { add_padding(steps, margins, border); }
};

struct RandomCrop {
  Size size;
  Margins margins;
  Border border;
  bool pad_if_needed;
  Library library;
  STOKER_FIELDS(RandomCrop, size, margins, border, pad_if_needed, library)

  Traits traits() const { return crop_traits(border, true); }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    // v1 pads what it has already padded, and v2 pads once. Mirrored borders show the difference.
    if (library == Library::kV1) add_padding(steps, margins, border);
    auto [left, top, right, bottom] = library == Library::kV1 ? Margins{} : margins;
    const auto missing = [&](int side) { return pad_if_needed ? std::max(0, side) : 0; };
    const int across = missing(size.width - (steps.size().width + left + right));
    const int down = missing(size.height - (steps.size().height + top + bottom));
    const Margins rest{left + across, top + down, right + across, bottom + down};
    // Where there is nothing to pad or to crop, v2 leaves boxes unclamped.
    if (rest != Margins{}) add_padding(steps, rest, border);

    require_room(steps, size);
    Random random = steps.next_random();
    const int y = random.below(steps.size().height - size.height + 1);
    const int x = random.below(steps.size().width - size.width + 1);
    if (steps.is_tracing()) steps.trace(kName, {{"top", y}, {"left", x}});
    if (size != steps.size()) add_crop(steps, Box::at(x, y, size));
  }
};

// timm's op of this name: each side is cropped or padded, at a random offset.
struct RandomCropOrPad {
  Size size;
  Border border;
  STOKER_FIELDS(RandomCropOrPad, size, border)

  Traits traits() const { return crop_traits(border, true); }
  MaybeSize output_size(MaybeSize) const { return size; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const auto offset = [&](int spare) {
      return (spare < 0 ? -1 : 1) * random.below(std::abs(spare) + 1);
    };
    const int top = offset(steps.size().height - size.height);
    const int left = offset(steps.size().width - size.width);
    if (steps.is_tracing()) steps.trace(kName, {{"top", top}, {"left", left}});
    add_crop(steps, Box::at(left, top, size), border);
  }
};

// Puts the image at a random place on a canvas whose sides are larger by a random factor.
struct RandomZoomOut {
  double probability;
  Interval factor;
  Border border;
  STOKER_FIELDS(RandomZoomOut, probability, factor, border)

  Traits traits() const { return crop_traits(border, true); }
  MaybeSize output_size(MaybeSize) const { return std::nullopt; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    if (!random.chance(probability)) {
      if (steps.is_tracing()) steps.trace(kName, {{"applied", false}});
      return;
    }
    const float drawn = random.uniform(factor.low, factor.high);  // v2 multiplies in floats.
    const auto spare = [&](int side) { return round_to_int(std::floor(side * drawn)) - side; };
    const int across = spare(steps.size().width), down = spare(steps.size().height);
    const int left = int(across * random.uniform()), top = int(down * random.uniform());
    const Margins margins{left, top, across - left, down - top};
    if (steps.is_tracing())
      steps.trace(kName, {{"applied", true}, {"padding", TraceValue::list(margins)}});
    add_padding(steps, margins, border);
  }
};

struct Flip {
  bool horizontal;
  Probability probability;
  STOKER_FIELDS(Flip, horizontal, probability)

  Traits traits() const { return {.is_random = is_uncertain(probability), .moves_pixels = true}; }

  void draw(StepBuilder& steps) const {
    if (!steps.applies(horizontal ? "RandomHorizontalFlip" : "RandomVerticalFlip", probability))
      return;
    if (steps.is_recording_moves())
      steps.record_move("flip", steps.size(), {{"horizontal", horizontal}});
    steps.add(FlipStep{horizontal});
  }
};

}  // namespace stoker::ops
