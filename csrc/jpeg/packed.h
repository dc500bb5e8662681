#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "jpeg/bands.h"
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

namespace stoker::jpeg {

// Writes the form that is described above.
class Packer {
 public:
  // The result lives until the next call, and may be read a vector past its end. Throws Declined.
  Bytes pack(Bands& bands, int orientation);

 private:
  void add_tile(const Bands& bands, int row, int first_column);
  uint8_t* make_room(size_t bytes);

  std::vector<uint8_t> bytes_;
  size_t size_ = 0;
};

// Bands from what a Packer has written, which is trusted.
class PackedBands final : public Bands {
 public:
  explicit PackedBands(const Kernels& kernels) : Bands(own_header_, kernels) {}

  // Returns the EXIF orientation.
  int read(Bytes packed);

 private:
  Range widened(Range wanted) const override;
  void fill(Range rows) override;

  Bytes tiles_of(int row) const;

  Header own_header_;
  Bytes packed_;
};

}  // namespace stoker::jpeg
