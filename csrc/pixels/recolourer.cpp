#include "pixels/recolourer.h"

#include <utility>

namespace stoker {
namespace {

using Levels = LevelMap::value_type;
using Histogram = std::array<int64_t, 256>;

template <class Function>
Levels tabulate(Function function) {
  Levels levels;
  for (int i = 0; i < 256; ++i) levels[i] = static_cast<uint8_t>(function(i));
  return levels;
}

Levels unchanged() {
  return tabulate([](int level) { return level; });
}

template <Arithmetic kArithmetic>
Levels enhanced(double factor, float base) {
  const Enhancement<kArithmetic> enhance(factor);
  return tabulate([&](int level) { return enhance(static_cast<float>(level), base); });
}

Levels contrasted(double factor, uint64_t grey_sum, int64_t pixels, Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kPillow) {
    const int mean = static_cast<int>(static_cast<double>(grey_sum) / pixels + 0.5);
    return enhanced<Arithmetic::kPillow>(factor, static_cast<float>(mean));
  }
  const float mean = static_cast<float>(grey_sum) / static_cast<float>(pixels);
  return arithmetic == Arithmetic::kTensorV1 ? enhanced<Arithmetic::kTensorV1>(factor, mean)
                                             : enhanced<Arithmetic::kTensorV2>(factor, mean);
}

Levels stretched(Range used, Arithmetic arithmetic) {
  const int low = used.begin, spread = used.size() - 1;
  if (spread == 0) return unchanged();
  const double scale = 255.0 / spread;
  const float v1_scale = 1.f / spread * 255, v2_divisor = spread * static_cast<float>(1. / 255);
  return tabulate([&](int level) {
    if (arithmetic == Arithmetic::kPillow) return clip_to_level(int(level * scale - low * scale));
    if (arithmetic == Arithmetic::kTensorV1) return clip_to_level(int((level - low) * v1_scale));
    return clip_to_level(int((level - low) / v2_divisor));
  });
}

Levels equalized(const Histogram& counts, int64_t pixels) {
  const auto last = std::find_if(counts.rbegin(), counts.rend(), [](int64_t n) { return n > 0; });
  const int64_t step = (pixels - *last) / 255;
  if (step == 0) return unchanged();
  int64_t below = step / 2;
  return tabulate([&](int level) {
    return std::min<int64_t>(255, std::exchange(below, below + counts[level]) / step);
  });
}

std::array<Histogram, kChannels> histograms(Image image) {
  // Neighbours often have the same level. With a table each, they need not wait for one another.
  std::array<Histogram, kChannels> even{}, odd{};
  for (int y = 0; y < image.size.height; ++y) {
    const uint8_t* const lines[] = {image.line(y, 0), image.line(y, 1), image.line(y, 2)};
    int x = 0;
    for (; x + 1 < image.size.width; x += 2) {
      for (int c = 0; c < kChannels; ++c) ++even[c][lines[c][x]], ++odd[c][lines[c][x + 1]];
    }
    for (int c = 0; c < kChannels && x < image.size.width; ++c) ++even[c][lines[c][x]];
  }
  for (int c = 0; c < kChannels; ++c) {
    for (int level = 0; level < 256; ++level) even[c][level] += odd[c][level];
  }
  return even;
}

// For the effects that do not look at the image.
Levels fixed_levels(Effect effect, double value) {
  const int whole = static_cast<int>(value);
  switch (effect) {
    case Effect::kBrightness:
      return enhanced<Arithmetic::kPillow>(value, 0);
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
      return unchanged();
  }
}

bool mixes_channels(Effect effect) {
  return effect == Effect::kSaturation || effect == Effect::kHue || effect == Effect::kGrey;
}

}  // namespace

void Recolourer::apply(const Adjustment& adjustment, Image image) {
  if (adjustment.depends_on_all_pixels() || mixes_channels(adjustment.effect)) finish(image);
  if (mixes_channels(adjustment.effect)) return mix_channels(adjustment, image);
  const LevelMap next = level_map(adjustment, image);
  if (!std::exchange(has_pending_, true)) return void(pending_ = next);
  for (int c = 0; c < kChannels; ++c) {
    for (uint8_t& level : pending_[c]) level = next[c][level];
  }
}

void Recolourer::finish(Image image) {
  if (std::exchange(has_pending_, false)) kernels_.map_levels(pending_, image);
}

LevelMap Recolourer::level_map(const Adjustment& adjustment, Image image) const {
  const auto [effect, value, arithmetic, single_channel] = adjustment;
  const int64_t pixels = int64_t{image.size.width} * image.size.height;
  LevelMap map;
  if (effect == Effect::kAutocontrast) {
    for (int c = 0; c < kChannels; ++c)
      map[c] = stretched(kernels_.levels_used(image, c), arithmetic);
  } else if (effect == Effect::kEqualize) {
    const auto counts = histograms(image);
    for (int c = 0; c < kChannels; ++c) map[c] = equalized(counts[c], pixels);
  } else if (effect == Effect::kContrast) {
    // Only Pillow's weights sum to one, and so leave the level of a single channel as it is.
    const uint64_t sum =
        kernels_.sum_grey(image, single_channel ? Arithmetic::kPillow : arithmetic);
    map.fill(contrasted(value, sum, pixels, arithmetic));
  } else {
    map.fill(fixed_levels(effect, value));
  }
  return map;
}

void Recolourer::mix_channels(const Adjustment& adjustment, Image image) const {
  const auto [effect, value, arithmetic, single_channel] = adjustment;
  if (single_channel) return;
  if (effect == Effect::kHue) return kernels_.turn_hue(value, arithmetic, image);
  kernels_.saturate(effect == Effect::kGrey ? 0 : value, arithmetic, image);
}

}  // namespace stoker
