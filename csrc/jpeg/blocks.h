#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "jpeg/seek_index.h"

namespace stoker::jpeg {

// Some MCUs of one row, from a checkpoint on: a stream of bits that depends on no other.
struct Segment {
  int mcus;
  Checkpoint start;
  int until_restart;  // MCUs before the first restart marker; INT_MAX if there are none
  size_t bit;         // where it starts among the unstuffed bits
  // Receives its blocks in the file's order, coefficients in zigzag order.
  // One more block after them may be overwritten.
  int16_t* blocks;
};

// Work for the inverse DCT: pairs of blocks of one component that lie side by side in the picture.
struct BlockPairs {
  // The kernel takes whole groups, so the arrays are padded to a multiple of this.
  static constexpr int kGroup = kMaxVector / 4;

  const int16_t* const* left;
  const int16_t* const* right;
  uint8_t* const* pixels;
  size_t count;
};

}  // namespace stoker::jpeg
