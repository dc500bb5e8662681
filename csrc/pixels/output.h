#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "pixels/image.h"
#include "pixels/items.h"
#include "simd/portability.h"

namespace stoker {

using PerChannel = std::array<float, kRgb>;

// The usual way from levels to floats: scale, subtract a mean, divide by a deviation, and round.
struct Formula {
  enum Encoding { kFloat32, kFloat16, kBfloat16 };

  // A scale in two parts can give what dividing by 255 gives, and much faster.
  struct Scale {
    float high, low;
  };

  // Returns the bits of one item. The 16-bit encodings cut corners, which a check against the table
  // catches.
  template <Encoding kEncoding>
  static STOKER_INLINE auto item(uint8_t level, Scale scale, float mean, float deviation) {
    const auto x = static_cast<float>(level);
    const auto bits = std::bit_cast<uint32_t>((x * scale.high + x * scale.low - mean) / deviation);
    if constexpr (kEncoding == kFloat32) {
      return bits;
    } else if constexpr (kEncoding == kBfloat16) {
      return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    } else {
      constexpr uint32_t kRebiasAndRound = 0x1000 - ((127u - 15) << 23);
      return static_cast<uint16_t>((bits >> 16 & 0x8000) |
                                   ((bits + kRebiasAndRound) >> 13 & 0x7FFF));
    }
  }

  Encoding encoding;
  Scale scale;
  PerChannel mean;
  PerChannel deviation;
};

// Where the items of one image lie in a batch.
struct Layout {
  int channels;
  Size size;
  bool channels_last;

  size_t items() const { return size_t(channels) * size.width * size.height; }
  ptrdiff_t column_stride() const { return channels_last ? channels : 1; }
  size_t offset(int channel, int x, int y) const {
    const size_t pixel = size_t(y) * size.width + x;
    return channels_last ? pixel * channels + channel
                         : size_t(channel) * size.width * size.height + pixel;
  }
};

// How a finished image is written into a batch.
struct OutputFormat {
  // `items` has, for each channel, the output for each of the 256 levels. Any chain of casts,
  // scaling and normalising is such a table, so the result can be torch's own. The other two are a
  // guess at how it was made. Throws std::invalid_argument unless items are of 2, 4 or 8 bytes.
  void set_table(Bytes items, PerChannel mean, PerChannel deviation);

  size_t item_bytes() const { return table.empty() ? 1 : table.size() / (kRgb * 256); }
  size_t image_bytes(Size size) const { return item_bytes() * channels * size.width * size.height; }

  int channels = kRgb;  // With 1, only the first channel is written.
  bool channels_last = false;
  bool leaves_floats = false;  // Bytes are written, for a device to convert and to erase.
  ItemType type = ItemType::kUint8;
  // These belong to a Normalize that comes after erasing, and so applies to the patches too.
  PerChannel patch_mean{0, 0, 0};
  PerChannel patch_deviation{1, 1, 1};
  std::vector<uint8_t> table;  // It is empty for plain bytes.
  // Arithmetic vectorises and lookups do not, so it is used where it gives exactly the table.
  std::optional<Formula> formula;
};

// An image that has been through all its steps. A flip at the end is left to the writing.
struct FinishedImage {
  Image pixels;
  bool is_mirrored = false;
};

// A finished image in memory of its own.
struct OwnedImage {
  Size size;
  std::shared_ptr<uint8_t[]> data;
};

}  // namespace stoker
