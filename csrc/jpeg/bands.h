#pragma once

#include "jpeg/block_memory.h"
#include "jpeg/header.h"
#include "simd/kernels.h"

namespace stoker::jpeg {

// Gives the coefficients under a box of MCUs, a band of rows at a time. Bands are small enough to
// stay in the cache until the inverse DCT has read them.
//
// An MCU has its blocks in a sequential file's order, and a block is in zigzag order.
class Bands {
 public:
  Bands(const Header& header, const Kernels& kernels) : header_(header), kernels_(kernels) {}
  Bands(const Bands&) = delete;

  const Header& header() const { return header_; }

  void open(Box mcus);

  // The most rows that a band has.
  int band_height() const { return band_height_; }

  // Decodes the next band, and returns its MCU rows. May throw Declined.
  Range decode_next();

  // MCU (column, row) of the current band is at row(row) + offset(column).
  int16_t* row(int row) const { return memory_.block(0) + (row - rows_.begin) * row_size(); }
  int offset(int column) const {
    return (column - columns_.begin) * header_.mcu_blocks * kBlockSize;
  }

 protected:
  ~Bands() = default;

  // The columns that have to be decoded to get those that are wanted.
  virtual Range widened(Range wanted) const = 0;
  virtual void fill(Range rows) = 0;

  ptrdiff_t row_size() const { return offset(columns_.end); }

  const Header& header_;
  const Kernels& kernels_;
  Box wanted_;
  Range columns_;
  BlockMemory memory_;

 private:
  Range rows_;
  int band_height_ = 0;
};

}  // namespace stoker::jpeg
