#pragma once

#include <cmath>
#include <string>
#include <variant>

#include "ops/colour.h"
#include "ops/warps.h"
#include "simd/vectorised.h"

// RandAugment, TrivialAugment, AutoAugment and AugMix, of torchvision and of timm. Each chooses
// among augmentations, and an augmentation draws its strength in one of three ways.

namespace stoker::ops {

// A strength that is one of these values.
struct Bins {
  std::vector<double> values;
  STOKER_FIELDS(Bins, values)

  double draw(int, Random& random) const { return choice(values, random); }
};

// A strength in whole pixels. There are `count` even steps from zero to a fraction of the side, and
// one of those in `used` is drawn.
struct BinsOfSide {
  double fraction;
  int count;
  Range used;
  STOKER_FIELDS(BinsOfSide, fraction, count, used)

  // int(torch.linspace(0, fraction * side, count)[bin]). torch fills the second half from the end.
  double draw(int side, Random& random) const {
    const int bin = used.begin + random.below(used.size());
    const auto end = static_cast<float>(fraction * side);
    if (bin == 0) return 0;
    const float step = end / (count - 1);
    return std::trunc(bin < count / 2 ? step * bin : std::fma(-step, float(count - 1 - bin), end));
  }
};

// A strength that follows timm's magnitude, which goes from 0 to `most`. At 10 it is `gain`.
struct Magnitude {
  double mean;
  double deviation;  // If it is infinite, the magnitude is uniform from zero to `mean`.
  double most, gain;
  bool whole;    // The strength is truncated.
  bool of_side;  // The strength is a fraction of the side.
  bool spread;   // The strength is only the upper bound of another uniform draw.
  STOKER_FIELDS(Magnitude, mean, deviation, most, gain, whole, of_side, spread)

  double draw(int side, Random& random) const {
    constexpr double kFullMagnitude = 10, kLeastSpread = 0.1;
    double magnitude = mean;
    if (std::isinf(deviation)) {
      magnitude *= random.uniform();
    } else if (deviation > 0) {
      magnitude += deviation * normal(random);
    }
    double value = std::max(0., std::min(magnitude, most)) / kFullMagnitude * gain;
    if (of_side) value *= side;
    if (spread) value = random.uniform(kLeastSpread, std::min(value, gain));
    return whole ? std::trunc(value) : value;
  }
};

// One choice of a policy. The effect's value is `offset` plus the strength, clamped to `limits`.
struct Augmentation {
  Effect effect;
  double probability;
  std::variant<Bins, BinsOfSide, Magnitude> strength;
  bool is_signed;  // The strength is negated half of the time.
  double offset;
  Interval limits;
  std::vector<Filter> filters;  // One of them is drawn, and used if the effect is a warp.
  std::optional<Colour> fill;
  Reference reference;
  STOKER_FIELDS(Augmentation, effect, probability, strength, is_signed, offset, limits, filters,
                fill, reference)

  // If the draws are being traced, what was applied is added to `applied`.
  void draw(StepBuilder& steps, Random& random, TraceValue::List& applied) const {
    if (!random.chance(probability)) return;
    const int side = effect == Effect::kTranslateY ? steps.size().height : steps.size().width;
    double value = std::visit([&](const auto& kind) { return kind.draw(side, random); }, strength);
    if (is_signed && random.chance(0.5)) value = -value;
    value = std::clamp(offset + value, limits.low, limits.high);
    const Filter filter = choice(filters, random);
    const bool warps = effect >= Effect::kRotate;
    warps ? add_warp(steps, placed(value, steps.size(), {filter, fill, reference}))
          : add_effect(steps, effect, value, reference);
    if (!steps.is_tracing()) return;
    TraceValue::Fields entry{{"name", name_of(effect)}, {"value", value}};
    if (warps) entry.emplace_back("interpolation", name_of(filter));
    applied.push_back(entry);
  }

  PlacedWarp placed(double value, Size image, const WarpStyle& style) const {
    if (effect == Effect::kRotate) return Rotation{value}.placed(image, style);
    if (reference.library == Library::kTimm) return {style.with(timm_matrix(value)), image};
    return torchvision_affine(value).placed(image, style);
  }

  Matrix timm_matrix(double value) const {
    if (effect == Effect::kShearX) return {1, value, 0, 0, 1, 0};
    if (effect == Effect::kShearY) return {1, 0, 0, value, 1, 0};
    if (effect == Effect::kTranslateX) return {1, 0, value, 0, 1, 0};
    return {1, 0, 0, 0, 1, value};
  }

  AffineParameters torchvision_affine(double value) const {
    const double slant = std::atan(value) * (180 / std::numbers::pi);
    if (effect == Effect::kShearX) return {.centre = Point{}, .shear = {slant, 0}};
    if (effect == Effect::kShearY) return {.centre = Point{}, .shear = {0, slant}};
    return {.translate = effect == Effect::kTranslateX ? Point{value, 0} : Point{0, value}};
  }
};

inline Traits policy_traits(const std::vector<Augmentation>& choices) {
  const auto on_tensor = [](const Augmentation& entry) { return entry.reference.tensor; };
  Traits traits = kFixedWarp;
  traits.is_random = true;
  if (std::ranges::any_of(choices, on_tensor)) traits.remark = kTensorWarpRemark;
  return traits;
}

// Applies `count` of the choices. They are drawn with replacement, or by weight without it.
struct RandAugment {
  std::string name;  // A trace lists the draw under this name.
  std::vector<Augmentation> choices;
  std::vector<double> weights;  // There may be none.
  int count;
  STOKER_FIELDS(RandAugment, name, choices, weights, count)

  Traits traits() const { return policy_traits(choices); }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    TraceValue::List applied;
    std::vector<double> remaining = weights;
    for (int i = 0; i < count; ++i) {
      if (remaining.empty()) {
        choice(choices, random).draw(steps, random, applied);
      } else {
        const int index = weighted_choice(remaining, random);
        remaining[index] = 0;
        choices.at(index).draw(steps, random, applied);
      }
    }
    if (steps.is_tracing()) steps.trace(name, {{"ops", applied}});
  }
};

// Applies one of the policies.
struct AutoAugment {
  std::vector<std::vector<Augmentation>> policies;
  STOKER_FIELDS(AutoAugment, policies)

  Traits traits() const { return policy_traits(policies.at(0)); }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    TraceValue::List applied;
    for (const Augmentation& entry : choice(policies, random)) entry.draw(steps, random, applied);
    if (steps.is_tracing()) steps.trace(kName, {{"ops", applied}});
  }
};

// The kernels of AugMix. `sums` has a float for each value, line by line.

// Pillow's blend, which moves `image` towards `other`.
STOKER_INLINE void blend_images(Image other, float share, Image image) {
  const Enhancement<Arithmetic::kPillow> enhance(share);
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < image.channels; ++c) {
      const uint8_t* const __restrict from = other.line(y, c);
      uint8_t* const __restrict line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) line[x] = enhance(from[x], line[x]);
    }
  }
}

STOKER_INLINE void add_weighted(Image image, float weight, float* __restrict sums) {
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < image.channels; ++c, sums += image.size.width) {
      const uint8_t* const line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) sums[x] += weight * line[x];
    }
  }
}

STOKER_INLINE void truncate_sums(const float* sums, Image image) {
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < image.channels; ++c, sums += image.size.width) {
      uint8_t* const __restrict line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) line[x] = clip_to_level(int(sums[x]));
    }
  }
}

// How AugMix joins its chains. The libraries round differently.
enum class Blending { kTorchvision, kTimm, kTimmBlended };
STOKER_ENUM_NAMES(Blending, "torchvision", "timm", "timm_blended")

// What the steps of one AugMix hand to each other.
struct AugMixScratch {
  Image original, blended;
  Buffer<uint8_t> original_pixels, blended_pixels;
  Buffer<float> sums;
};

// Saves the image from which every chain starts.
struct BeginAugMixStep {
  Blending blending;
  float share;             // The weight of all the chains together.
  bool fills_with_colour;  // A chain may turn a grey image into one of three channels.

  void apply(Canvas& canvas, StepState&) const {
    AugMixScratch& mix = canvas.scratch<AugMixScratch>();
    const Image image = fills_with_colour ? canvas.rgb_pixels() : canvas.pixels();
    const auto save = [&](Buffer<uint8_t>& buffer, Image& copy) {
      copy_image(image, copy = allocate_image(buffer, image.size, image.channels));
    };
    save(mix.original_pixels, mix.original);
    if (blending == Blending::kTimmBlended) return save(mix.blended_pixels, mix.blended);
    const size_t count = size_t(image.size.width) * image.size.height * image.channels;
    std::fill_n(mix.sums.reserve(count), count, 0.f);
    if (blending == Blending::kTorchvision)
      run_vectorised<add_weighted>(canvas.kernels(), image, 1 - share, mix.sums.data());
  }
};

// Takes in a chain's result, and replaces it with the next chain's input, or at last with the mix.
struct EndChainStep {
  Blending blending;
  float share, weight;
  bool last;

  void apply(Canvas& canvas, StepState&) const {
    const Kernels& kernels = canvas.kernels();
    AugMixScratch& mix = canvas.scratch<AugMixScratch>();
    const Image image = mix.original.channels == kRgb ? canvas.rgb_pixels() : canvas.pixels();
    if (blending == Blending::kTimmBlended) {
      run_vectorised<blend_images>(kernels, image, weight, mix.blended);
      return copy_image(last ? mix.blended : mix.original, image);
    }
    const float scale = blending == Blending::kTorchvision ? share : 1;
    run_vectorised<add_weighted>(kernels, image, weight * scale, mix.sums.data());
    if (!last) return copy_image(mix.original, image);
    run_vectorised<truncate_sums>(kernels, mix.sums.data(), image);
    if (blending == Blending::kTorchvision) return;
    run_vectorised<blend_images>(kernels, image, share, mix.original);
    copy_image(mix.original, image);
  }
};

// Mixes the image with the results of `width` chains, each of `depth` choices.
struct AugMix {
  std::vector<Augmentation> choices;
  int width;
  int depth;  // If it is not positive, each chain draws a depth from one to three.
  double alpha;
  Blending blending;
  STOKER_FIELDS(AugMix, choices, width, depth, alpha, blending)

  Traits traits() const { return policy_traits(choices); }

  void draw(StepBuilder& steps) const {
    if (steps.is_recording_moves())
      steps.refuse("AugMix blends several warps, so no target can follow");
    Random random = steps.next_random();
    const float share = dirichlet(alpha, 2, random)[0];
    const std::vector<float> drawn = dirichlet(alpha, width, random);
    const std::vector<float> weights =
        blending == Blending::kTimmBlended ? blended_weights(drawn, share) : drawn;
    TraceValue::List chains;
    const auto fills_with_colour = [](const Augmentation& entry) {
      return entry.fill && std::ranges::count(*entry.fill, (*entry.fill)[0]) < kRgb;
    };
    steps.add(BeginAugMixStep{blending, share, std::ranges::any_of(choices, fills_with_colour)});
    for (int i = 0; i < width; ++i) {
      TraceValue::List applied;
      const int length = depth > 0 ? depth : 1 + random.below(3);
      for (int j = 0; j < length; ++j) choice(choices, random).draw(steps, random, applied);
      steps.add(EndChainStep{blending, share, weights[i], i + 1 == width});
      if (steps.is_tracing())
        chains.push_back(TraceValue::Fields{{"weight", double{drawn[i]}}, {"ops", applied}});
    }
    if (steps.is_tracing()) steps.trace(kName, {{"share", double{share}}, {"chains", chains}});
  }

  // Returns timm's weights for blending the chains in one by one, to the same effect as a sum.
  static std::vector<float> blended_weights(std::vector<float> weights, float share) {
    float left = 1;
    for (size_t i = weights.size(); i-- > 0;) {
      weights[i] = left > 0 ? std::min(1.f, weights[i] * share / left) : 0;
      left *= 1 - weights[i];
    }
    return weights;
  }
};

}  // namespace stoker::ops
