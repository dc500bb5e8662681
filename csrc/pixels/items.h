#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "simd/portability.h"

// The kinds of number in a batch, for the work that follows conversion: erasing and mixing.

namespace stoker {

enum class ItemType { kUint8, kFloat16, kBfloat16, kFloat32, kFloat64, kOther };

// Each of these has a Stored type, and converts it from and to the Real type that torch computes
// in.
namespace items {

struct Uint8 {
  using Stored = uint8_t;
  using Real = float;

  static STOKER_INLINE Real read(Stored item) { return item; }
  static STOKER_INLINE Stored write(Real value) {
    return static_cast<Stored>(static_cast<int>(std::nearbyint(value)));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Real = float;

  static STOKER_INLINE Real read(Stored item) {
    const uint32_t shifted = (item & 0x7FFFu) << 13, sign = (item & 0x8000u) << 16;
    const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f);
    return std::bit_cast<float>(sign | (shifted >= 0x0F800000 ? shifted | 0x7F800000 : finite));
  }

  static STOKER_INLINE Stored write(Real value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7FFFFFFF;
    // Adding a half leaves just the bits that a subnormal keeps, rounded.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3F000000;
    const uint32_t ordinary = (size - ((127u - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const uint32_t special = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    const uint32_t result = size < 0x38800000 ? subnormal : size < 0x47800000 ? ordinary : special;
    return static_cast<Stored>((bits >> 16 & 0x8000) | result);
  }
};

struct Bfloat16 {
  using Stored = uint16_t;
  using Real = float;

  static STOKER_INLINE Real read(Stored item) { return std::bit_cast<float>(uint32_t{item} << 16); }
  static STOKER_INLINE Stored write(Real value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return static_cast<Stored>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
};

template <class T>
struct Native {
  using Stored = T;
  using Real = T;

  static STOKER_INLINE Real read(Stored item) { return item; }
  static STOKER_INLINE Stored write(Real value) { return value; }
};

}  // namespace items

// Calls `function` with the struct in `items` that `type` names.
template <class Function>
auto with_items(ItemType type, Function function) {
  switch (type) {
    case ItemType::kUint8:
      return function(items::Uint8());
    case ItemType::kFloat16:
      return function(items::Float16());
    case ItemType::kBfloat16:
      return function(items::Bfloat16());
    case ItemType::kFloat32:
      return function(items::Native<float>());
    case ItemType::kFloat64:
      return function(items::Native<double>());
    default:
      throw std::invalid_argument("only floats and bytes can be erased or mixed");
  }
}

}  // namespace stoker
