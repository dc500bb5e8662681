#pragma once

#include <cmath>

#include "plan/step_builder.h"

// Ops that overwrite rectangles.

namespace stoker::ops {

// Fills a box with one colour, while the image is still bytes.
struct FillStep {
  Box box;
  Colour colour;

  std::optional<Box> input_window(StepState& step) const { return step.output_window; }

  void apply(Canvas& canvas, StepState& step) const {
    const Image image = canvas.pixels_for(colour);
    const auto [columns, rows] = box.intersection(step.output_window).within(step.output_window);
    for (int y = rows.begin; y < rows.end && columns.size() > 0; ++y) {
      for (int c = 0; c < image.channels; ++c)
        std::memset(image.line(y, c) + columns.begin, colour[c], columns.size());
    }
  }
};

// A constant, a normal draw for each channel, or a normal draw for each value. The names are
// timm's.
enum class Filling { kConstant, kRandomColour, kNoise };
STOKER_ENUM_NAMES(Filling, "const", "rand", "pixel")

// What to write into an erased rectangle.
struct Eraser {
  Filling filling;
  PerChannel value;
  int channels;
  bool on_floats;  // It is then written into the batch, after the image has been converted.
  STOKER_FIELDS(Eraser, filling, value, channels, on_floats)

  Traits traits() const {
    return {.is_random = true,
            .erases = true,
            .works_on_bytes = !on_floats,
            .works_on_floats = on_floats};
  }

  // If the draws are being traced, the rectangle is added to `regions`.
  void erase(StepBuilder& steps, Box box, Random& random, TraceValue::List& regions) const {
    if (box.x.size() == 0 || box.y.size() == 0) return;
    Patch patch{box, value, std::nullopt};
    if (filling == Filling::kNoise) patch.noise = random.bits();
    if (filling == Filling::kRandomColour) {
      for (float& level : patch.value) level = normal(random);
    }
    if (on_floats) {
      steps.add_patch(patch);
    } else {
      const auto [red, green, blue] = patch.value;
      steps.add(FillStep{box, {uint8_t(red), uint8_t(green), uint8_t(blue)}});
    }
    if (!steps.is_tracing()) return;
    const std::vector<double> colour(patch.value.begin(), patch.value.begin() + channels);
    TraceValue::Fields region = TraceValue::box(box);
    region.emplace_back("value", patch.noise ? TraceValue(TraceValue::Noise{patch, channels})
                                             : TraceValue::list(colour));
    regions.push_back(region);
  }
};

struct RandomErasing {
  double probability;
  Interval scale, ratio;
  Range counts;  // The number of rectangles is drawn from this range.
  int splits;    // With two or more, the first of that many parts of a batch is not erased.
  Eraser eraser;
  STOKER_FIELDS(RandomErasing, probability, scale, ratio, counts, splits, eraser)

  Traits traits() const {
    Traits traits = eraser.traits();
    traits.needs_batch_slot = splits > 1;
    return traits;
  }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    TraceValue::List regions;
    const bool spared = splits > 1 && steps.batch_row() < steps.batch_rows() / splits;
    if (!spared && random.chance(probability)) {
      const int count = counts.begin + random.below(counts.size());
      for (int i = 0; i < count; ++i) {
        if (const auto box = random_region(count, steps.size(), random))
          eraser.erase(steps, *box, random, regions);
      }
    }
    if (steps.is_tracing()) steps.trace(kName, {{"regions", regions}});
  }

  // Draws one of `count` rectangles, or nothing if no attempt fits.
  std::optional<Box> random_region(int count, Size image, Random& random) const {
    constexpr int kAttempts = 10;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const double area =
          random.uniform(scale.low, scale.high) * image.width * image.height / count;
      const double aspect = log_uniform(ratio, random);
      const Size size{round_to_int(std::sqrt(area / aspect)),
                      round_to_int(std::sqrt(area * aspect))};
      if (size.width < image.width && size.height < image.height) {
        const int top = random.below(image.height - size.height + 1);
        return Box::at(random.below(image.width - size.width + 1), top, size);
      }
    }
    return std::nullopt;
  }
};

// Erases `count` squares around random pixels.
struct Cutout {
  double probability;
  int length, count;
  Eraser eraser;
  STOKER_FIELDS(Cutout, probability, length, count, eraser)

  Traits traits() const { return eraser.traits(); }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    TraceValue::List regions;
    const Size image = steps.size();
    const int squares = random.chance(probability) ? count : 0, half = length / 2;
    for (int i = 0; i < squares; ++i) {
      const int y = random.below(image.height), x = random.below(image.width);
      const Box square{{x - half, x + half}, {y - half, y + half}};
      eraser.erase(steps, square.intersection(Box::whole(image)), random, regions);
    }
    if (steps.is_tracing()) steps.trace(kName, {{"regions", regions}});
  }
};

}  // namespace stoker::ops
