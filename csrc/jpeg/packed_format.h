#pragma once

#include <array>
#include <cstdint>

#include "jpeg/header.h"

// A JPEG's coefficients in a form that vectors can unpack, about twice the size of the file.
//
// It is a Frame, the offset of each tile and of the end, and the tiles, row by row. A tile is 32
// pixels of a row of MCUs. It has a head for each block, and then each block's body:
//
//   head        16 bits: the DC value in the top twelve, and the length of the mask in the rest
//   mask        0 to 8 bytes: a bit for each place that has a value; bit 0 if there are outliers
//   values      a signed byte for each of those places
//   outliers    for each value that fits neither: its place, with kMoreOutliers, and 16 bits
namespace stoker::jpeg::packed {

constexpr int kTileWidth = 32;
constexpr int kLengthBits = 4;
constexpr int kMoreOutliers = 0x80;
constexpr int kOutlierBytes = 3;

using Head = int16_t;
using Offset = uint32_t;

struct Frame {
  Size size;
  int component_count;
  int orientation;
  std::array<Size, kMaxComponents> blocks;
  std::array<std::array<int16_t, kBlockSize>, kMaxComponents> quantisers;
};

inline int tile_mcus(const Header& header) { return kTileWidth / header.mcu_size.width; }
inline int tile_blocks(const Header& header) { return tile_mcus(header) * header.mcu_blocks; }
inline int tiles_across(const Header& header) {
  return divide_up(header.mcus.width, tile_mcus(header));
}

}  // namespace stoker::jpeg::packed
