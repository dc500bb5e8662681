#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "pixels/image.h"
#include "simd/portability.h"

namespace stoker {

// torchvision has one implementation of each colour op for PIL images, and two for uint8 tensors.
// They round differently.
enum class Arithmetic { kPillow, kTensorV1, kTensorV2 };

// What each level of each channel becomes.
using LevelMap = std::array<std::array<uint8_t, 256>, kRgb>;

STOKER_INLINE uint8_t clip_to_level(int value) {
  return static_cast<uint8_t>(value < 0 ? 0 : value > 255 ? 255 : value);
}

template <Arithmetic kArithmetic>
STOKER_INLINE int grey_of(int red, int green, int blue) {
  if (kArithmetic == Arithmetic::kPillow)
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
  if (kArithmetic == Arithmetic::kTensorV1)
    return static_cast<int>(0.2989f * red + 0.587f * green + 0.114f * blue);
  return static_cast<int>(
      __builtin_fmaf(blue, 0.114f, __builtin_fmaf(green, 0.587f, 0.2989f * red)));
}

// Moves a level towards a base, or with a factor above one away from it.
template <Arithmetic kArithmetic>
class Enhancement {
 public:
  explicit Enhancement(double factor)
      : factor_(static_cast<float>(factor)), rest_(static_cast<float>(1 - factor)) {}

  STOKER_INLINE uint8_t operator()(float level, float base) const {
    if (kArithmetic == Arithmetic::kPillow) return finished(base + factor_ * (level - base));
    if (kArithmetic == Arithmetic::kTensorV1) return finished(factor_ * level + rest_ * base);
    return finished(__builtin_fmaf(base, rest_, level * factor_));
  }

  STOKER_INLINE uint8_t sharpened(float level, float smooth) const {
    if (kArithmetic != Arithmetic::kTensorV2) return (*this)(level, smooth);
    return finished(__builtin_fmaf(smooth - level, rest_, level));
  }

 private:
  static STOKER_INLINE uint8_t finished(float value) {
    return clip_to_level(static_cast<int>(value));
  }

  float factor_;
  float rest_;
};

}  // namespace stoker
