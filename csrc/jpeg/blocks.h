#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/scan_data.h"

namespace stoker::jpeg {

// Work for the inverse DCT: pairs of blocks of one component that lie side by side in the picture.
struct BlockPairs {
  // The kernel takes whole groups, so the arrays are padded to a multiple of this.
  static constexpr int kGroup = kMaxVector / 4;

  const int16_t* const* left;
  const int16_t* const* right;
  uint8_t* const* pixels;
  size_t count;
};

// One scan of a progressive file, and how far it has been read.
struct ScanReader {
  struct Place {
    size_t bit = 0;        // in `data`
    int empty_blocks = 0;  // that are left of a run with no new coefficient
    std::array<int, kMaxComponents> dc{};
  };

  const Scan* scan = nullptr;
  ScanData data;
  std::array<TabledCode, kMaxComponents> codes;
  Place place;
};

// The first MCUs of a row, to which each scan in turn adds its part.
struct McuRow {
  int number;
  int mcus;
  Range wanted;  // The coefficients of other MCUs may be left wrong.
  int16_t* blocks;
  uint64_t* nonzero;  // for each block, a bit for each place but the first
};

}  // namespace stoker::jpeg
