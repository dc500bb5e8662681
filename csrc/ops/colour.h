#pragma once

#include <string>
#include <utility>

#include "ops/blur.h"
#include "ops/channels.h"
#include "pixels/tensor_mean.h"
#include "plan/step_builder.h"

// Ops that change values and leave every pixel in its place.

namespace stoker::ops {

// What an op or a policy can do with one number. Only policies use those from kRotate on.
enum class Effect {
  kIdentity,
  kBrightness,
  kContrast,
  kSaturation,
  kHue,
  kGrey,
  kPosterize,
  kSolarize,
  kSolarizeAdd,
  kInvert,
  kAutocontrast,
  kEqualize,
  kSharpness,
  kBoxBlur,
  kRotate,
  kShearX,
  kShearY,
  kTranslateX,
  kTranslateY,
};
// The names are torchvision's, where it has them.
STOKER_ENUM_NAMES(Effect, "Identity", "Brightness", "Contrast", "Color", "Hue", "Grayscale",
                  "Posterize", "Solarize", "SolarizeAdd", "Invert", "AutoContrast", "Equalize",
                  "Sharpness", "GaussianBlur", "Rotate", "ShearX", "ShearY", "TranslateX",
                  "TranslateY")

// What each of the 256 levels of one channel becomes.
using LevelTable = LevelMap::value_type;

template <class Function>
LevelTable tabulate(Function function) {
  LevelTable table;
  for (int i = 0; i < 256; ++i) table[i] = static_cast<uint8_t>(function(i));
  return table;
}

inline LevelTable identity_table() {
  return tabulate([](int level) { return level; });
}

template <Arithmetic kArithmetic>
LevelTable enhancement_table(double factor, float base) {
  const Enhancement<kArithmetic> enhance(factor);
  return tabulate([&](int level) { return enhance(static_cast<float>(level), base); });
}

inline LevelTable contrast_table(Canvas& canvas, double factor, Reference reference) {
  const Arithmetic arithmetic = reference.arithmetic();
  const Image image = canvas.pixels();
  if (arithmetic == Arithmetic::kPillow) {
    const auto sum = static_cast<double>(canvas.kernels().sum_grey(image.as_rgb()));
    const int mean = static_cast<int>(sum / (int64_t{image.size.width} * image.size.height) + 0.5);
    return enhancement_table<Arithmetic::kPillow>(factor, static_cast<float>(mean));
  }
  // Only Pillow's weights sum to one, and so leave the level of a single channel as it is.
  const Arithmetic weights = reference.single_channel ? Arithmetic::kPillow : arithmetic;
  const float mean = canvas.scratch<TensorMean>().of(canvas.kernels(), image, weights);
  return arithmetic == Arithmetic::kTensorV1
             ? enhancement_table<Arithmetic::kTensorV1>(factor, mean)
             : enhancement_table<Arithmetic::kTensorV2>(factor, mean);
}

inline LevelTable autocontrast_table(Range used, Arithmetic arithmetic) {
  const int low = used.begin, spread = used.size() - 1;
  if (spread == 0) return identity_table();
  const double scale = 255.0 / spread;
  const float v1_scale = 1.f / spread * 255, v2_divisor = spread * static_cast<float>(1. / 255);
  return tabulate([&](int level) {
    if (arithmetic == Arithmetic::kPillow) return clip_to_level(int(level * scale - low * scale));
    if (arithmetic == Arithmetic::kTensorV1) return clip_to_level(int((level - low) * v1_scale));
    return clip_to_level(int((level - low) / v2_divisor));
  });
}

using Histogram = std::array<int64_t, 256>;

template <int kCount>
std::array<Histogram, kRgb> channel_histograms(Image image) {
  // Neighbours often have the same level. With a table each, they need not wait for one another.
  std::array<Histogram, kRgb> even{}, odd{};
  for (int y = 0; y < image.size.height; ++y) {
    const uint8_t* lines[kCount];
    for (int c = 0; c < kCount; ++c) lines[c] = image.line(y, c);
    int x = 0;
    for (; x + 1 < image.size.width; x += 2) {
      for (int c = 0; c < kCount; ++c) ++even[c][lines[c][x]], ++odd[c][lines[c][x + 1]];
    }
    for (int c = 0; c < kCount && x < image.size.width; ++c) ++even[c][lines[c][x]];
  }
  for (int c = 0; c < kCount; ++c) {
    for (int level = 0; level < 256; ++level) even[c][level] += odd[c][level];
  }
  return even;
}

inline LevelTable equalize_table(const Histogram& counts, int64_t pixels) {
  const auto last = std::find_if(counts.rbegin(), counts.rend(), [](int64_t n) { return n > 0; });
  const int64_t step = (pixels - *last) / 255;
  if (step == 0) return identity_table();
  int64_t below = step / 2;
  return tabulate([&](int level) {
    return std::min<int64_t>(255, std::exchange(below, below + counts[level]) / step);
  });
}

// Returns the table of an effect that does not look at the image.
inline LevelTable fixed_table(Effect effect, double value) {
  const int whole = round_to_int(std::trunc(value));
  switch (effect) {
    case Effect::kBrightness:
      return enhancement_table<Arithmetic::kPillow>(value, 0);
    case Effect::kPosterize:
      return tabulate([&](int level) { return level & 0xFF00 >> std::clamp(whole, 0, 8); });
    case Effect::kSolarize:
      return tabulate([&](int level) { return level < value ? level : 255 - level; });
    case Effect::kSolarizeAdd:
      return tabulate(
          [&](int level) { return level < 128 ? std::min(255, level + whole) : level; });
    case Effect::kInvert:
      return tabulate([](int level) { return 255 - level; });
    default:
      return identity_table();
  }
}

// An effect that maps each level of a channel to another level.
struct LevelStep {
  Effect effect;
  double value;
  Reference reference;

  bool depends_on_all_pixels() const {
    return effect == Effect::kContrast || effect == Effect::kAutocontrast ||
           effect == Effect::kEqualize;
  }

  std::optional<Box> input_window(StepState& step) const {
    return depends_on_all_pixels() ? std::nullopt : std::optional(step.output_window);
  }

  void apply(Canvas& canvas, StepState&) const {
    LevelMap map;
    if (effect == Effect::kContrast) {
      map.fill(contrast_table(canvas, value, reference));
    } else if (depends_on_all_pixels()) {
      measure(canvas.kernels(), canvas.pixels(), map);
    } else {
      map.fill(fixed_table(effect, value));
    }
    canvas.map_levels(map);
  }

  void measure(const Kernels& kernels, Image image, LevelMap& map) const {
    if (effect == Effect::kAutocontrast) {
      for (int c = 0; c < image.channels; ++c)
        map[c] = autocontrast_table(kernels.levels_used(image, c), reference.arithmetic());
      return;
    }
    const int64_t pixels = int64_t{image.size.width} * image.size.height;
    const auto counts =
        image.channels == 1 ? channel_histograms<1>(image) : channel_histograms<kRgb>(image);
    for (int c = 0; c < image.channels; ++c) map[c] = equalize_table(counts[c], pixels);
  }
};

// Saturation, hue or conversion to grey: an effect that mixes the three channels of a pixel.
struct ChannelMixStep {
  Effect effect;
  double value;
  Arithmetic arithmetic;

  std::optional<Box> input_window(StepState& step) const { return step.output_window; }

  void apply(Canvas& canvas, StepState&) const {
    Image image = canvas.pixels();
    if (image.channels == 1) return map_grey_levels(canvas);
    mix(canvas.kernels(), image);
    if (effect != Effect::kGrey) return;
    image.channels = 1;  // The three are equal now, so later steps need only work on one.
    canvas.set_pixels(image);
  }

  void mix(const Kernels& kernels, Image image) const {
    if (effect == Effect::kHue) return kernels.turn_hue(value, arithmetic, image);
    kernels.saturate(effect == Effect::kGrey ? 0 : value, arithmetic, image);
  }

  // Grey stays grey. Pillow leaves it as it is, but torch's rounding can change its level.
  void map_grey_levels(Canvas& canvas) const {
    if (arithmetic == Arithmetic::kPillow) return;
    const Image levels = allocate_image(canvas.scratch<Buffer<uint8_t>>(), {256, 1}, kRgb);
    for (int c = 0; c < kRgb; ++c) std::ranges::copy(identity_table(), levels.line(0, c));
    mix(canvas.kernels(), levels);
    LevelMap map;
    map.fill(tabulate([&](int level) { return levels.line(0, 0)[level]; }));
    canvas.map_levels(map);
  }
};

struct SharpenStep {
  double factor;
  Arithmetic arithmetic;

  void apply(Canvas& canvas, StepState&) const {
    const Image from = canvas.pixels();
    canvas.kernels().sharpen(from, factor, arithmetic, canvas.new_pixels(from.size));
  }
};

// Adds the step of any effect that is not a warp.
inline void add_effect(StepBuilder& steps, Effect effect, double value, Reference reference) {
  switch (effect) {
    case Effect::kIdentity:
      return;
    case Effect::kBoxBlur:
      return steps.add(BoxBlurStep{value});
    case Effect::kSharpness:
      if (steps.size().width > 2 && steps.size().height > 2)
        steps.add(SharpenStep{value, reference.arithmetic()});
      return;
    case Effect::kSaturation:
    case Effect::kHue:
    case Effect::kGrey:
      if (!reference.single_channel)
        steps.add(ChannelMixStep{effect, value, reference.arithmetic()});
      return;
    default:
      return steps.add(LevelStep{effect, value, reference});
  }
}

// Applies one effect with a given value, such as a brightness factor or the radius of a blur.
struct Adjust {
  std::string name;  // A trace lists the draw under this name.
  Probability probability;
  Effect effect;
  double value;
  Reference reference;
  STOKER_FIELDS(Adjust, name, probability, effect, value, reference)

  Traits traits() const { return {.is_random = is_uncertain(probability)}; }

  void draw(StepBuilder& steps) const {
    if (effect >= Effect::kRotate) steps.refuse("Adjust cannot warp");
    if (steps.applies(name, probability)) add_effect(steps, effect, value, reference);
  }
};

// Pillow's `point`: it maps levels through 256 entries for all channels, or 256 for each of three.
struct PointTable {
  std::vector<uint8_t> table;
  STOKER_FIELDS(PointTable, table)

  Traits traits() const { return {}; }

  void draw(StepBuilder& steps) const {
    if (table.size() != 256 && table.size() != kRgb * 256)
      steps.refuse("only a table of 256 or 768 levels can be applied to");
    steps.add(TableStep{table});
  }

  struct TableStep {
    Bytes table;

    std::optional<Box> input_window(StepState& step) const { return step.output_window; }

    void apply(Canvas& canvas, StepState&) const {
      LevelMap map;
      for (size_t c = 0; c < kRgb; ++c)
        std::copy_n(&table[256 * c % table.size()], 256, map[c].begin());
      if (map[0] != map[1] || map[0] != map[2]) canvas.rgb_pixels();
      canvas.map_levels(map);
    }
  };
};

struct ColorJitter {
  std::optional<Interval> brightness, contrast, saturation, hue;
  Reference reference;
  STOKER_FIELDS(ColorJitter, brightness, contrast, saturation, hue, reference)

  Traits traits() const { return {.is_random = true}; }

  void draw(StepBuilder& steps) const {
    constexpr Effect kEffects[] = {Effect::kBrightness, Effect::kContrast, Effect::kSaturation,
                                   Effect::kHue};
    const std::optional<Interval> ranges[] = {brightness, contrast, saturation, hue};
    Random random = steps.next_random();
    std::array<int, 4> order;
    shuffle(order, random);
    TraceValue factors[4];
    for (int i : order) {
      if (!ranges[i]) continue;
      const double factor = uniform_float(*ranges[i], random);
      factors[i] = factor;
      add_effect(steps, kEffects[i], factor, reference);
    }
    if (!steps.is_tracing()) return;
    steps.trace(kName, {{"order", TraceValue::list(order)},
                        {"brightness", factors[0]},
                        {"contrast", factors[1]},
                        {"saturation", factors[2]},
                        {"hue", factors[3]}});
  }
};

// The colour jitter of SSD. Each of its five changes is made with the same probability.
struct RandomPhotometricDistort {
  double probability;
  Interval brightness, contrast, saturation, hue;
  Reference reference;
  STOKER_FIELDS(RandomPhotometricDistort, probability, brightness, contrast, saturation, hue,
                reference)

  Traits traits() const { return {.is_random = true}; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const auto sometimes = [&](Effect effect, Interval range) -> TraceValue {
      if (!random.chance(probability)) return {};
      const double factor = uniform_float(range, random);
      add_effect(steps, effect, factor, reference);
      return factor;
    };
    const bool contrast_before = random.chance(0.5);
    TraceValue contrast_factor, permutation;
    const TraceValue brightness_factor = sometimes(Effect::kBrightness, brightness);
    if (contrast_before) contrast_factor = sometimes(Effect::kContrast, contrast);
    const TraceValue saturation_factor = sometimes(Effect::kSaturation, saturation);
    const TraceValue hue_factor = sometimes(Effect::kHue, hue);
    if (!contrast_before) contrast_factor = sometimes(Effect::kContrast, contrast);
    if (random.chance(probability))
      permutation = add_permutation(steps, reference.single_channel, random);
    if (!steps.is_tracing()) return;
    steps.trace(kName, {{"brightness_factor", brightness_factor},
                        {"contrast_factor", contrast_factor},
                        {"saturation_factor", saturation_factor},
                        {"hue_factor", hue_factor},
                        {"contrast_before", contrast_before},
                        {"channel_permutation", permutation}});
  }
};

}  // namespace stoker::ops
