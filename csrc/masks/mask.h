#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "masks/pixel_map.h"

namespace stoker {

// The kinds of number in a mask. Python passes any other as the one of these with its size.
enum class LabelType { kUint8, kInt16, kInt32, kInt64, kFloat32 };
STOKER_ENUM_NAMES(LabelType, "uint8", "int16", "int32", "int64", "float32")

// Calls `work` with a zero of the type.
template <class Work>
auto with_label_type(LabelType type, Work work) {
  if (type == LabelType::kUint8) return work(uint8_t{});
  if (type == LabelType::kInt16) return work(int16_t{});
  if (type == LabelType::kInt32) return work(int32_t{});
  if (type == LabelType::kInt64) return work(int64_t{});
  return work(float{});
}

inline size_t label_bytes(LabelType type) {
  return with_label_type(type, [](auto zero) { return sizeof zero; });
}

// An integer wraps around, so that the fill of an unsigned mask can be written as a signed one.
template <class T>
T fill_as(double fill) {
  if constexpr (std::is_integral_v<T>) return T(int64_t(fill));
  return T(fill);
}

// A view of the same window of one or more masks. Strides are in bytes.
struct MaskView {
  const uint8_t* data;  // The first pixel of the window.
  LabelType type;
  Box window;
  ptrdiff_t row_stride;
  size_t count = 1;
  ptrdiff_t mask_stride = 0;
  const Box* extents = nullptr;  // If there are any, each mask is 0 outside its own.
};

// Writes the masks one after another, as `map` moves them. `from` must cover the map's window.
// Only uint8 and int32 can be converted to another type.
void move_masks(const Kernels& kernels, const MaskView& from, const PixelMap& map, LabelType type,
                void* to);

}  // namespace stoker
