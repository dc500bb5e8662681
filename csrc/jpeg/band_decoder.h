#pragma once

#include <vector>

#include "jpeg/blocks.h"
#include "jpeg/header.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/seek_index.h"
#include "simd/kernels.h"

namespace stoker::jpeg {

// A file that is ready to be decoded from any checkpoint.
struct IndexedFile {
  Header header;
  HuffmanTables tables;
  SeekIndex index;
};

// Decodes the coefficients under a box of MCUs, a band of rows at a time. Bands are small enough to
// stay in the cache until the inverse DCT has read them.
class BandDecoder {
 public:
  void open(const IndexedFile& file, Box mcus);

  // The most rows that a band has.
  int band_height() const { return band_height_; }

  // Decodes the band that starts at MCU row `first`, and returns its rows.
  Range decode(const Kernels& kernels, int first);

  // MCU (column, row) of the current band is at row(row) + offset(column).
  const int16_t* row(int row) const {
    return coefficients_.data() + (row - rows_.begin) * row_size_;
  }
  int offset(int column) const { return offsets_[column - cuts_.front()]; }

 private:
  void cut_rows();
  Bytes coded_bytes(int row, size_t cut) const;
  void gather_segments();

  const IndexedFile* file_ = nullptr;
  Box mcus_;
  Range rows_;
  int band_height_ = 0;
  ptrdiff_t row_size_ = 0;
  std::vector<int> cuts_;  // Every row is cut into segments at these MCU columns.
  std::vector<int> offsets_;
  std::vector<Segment> segments_;
  Buffer<uint8_t> bits_;
  Buffer<int16_t> coefficients_;
};

}  // namespace stoker::jpeg
