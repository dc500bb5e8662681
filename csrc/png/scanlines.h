#pragma once

#include <array>

#include "png/chunks.h"
#include "png/unfilter.h"

namespace stoker::png {

// The rows of one PNG file at a time, inflated and unfiltered as far down as they are asked for.
//
// The first read of a file checks all of it, and leaves an index in the store. That shows later
// reads of the same bytes that they are sound, so those stop soon after the last row that they
// need.
class Scanlines {
 public:
  Scanlines(DecoderContext& context, Inflater& inflater) : context_(context), inflater_(inflater) {}

  // Starts on a file, and takes no memory yet. `chunks` must outlive the use of the rows.
  void open(const Encoded& encoded, const Chunks& chunks);

  // Declines the file unless all of it is sound.
  void check();

  // Returns rows from the top, at least `count` of them, and checks the file if that is not done.
  FilteredRows first_rows(int count);

 private:
  // The index divides the rows evenly into parts, and has a checksum of each one's inflated bytes.
  static constexpr int kParts = 32;

  void read_all(bool makes_index);
  bool read_start(int count);
  void deinterlace();
  std::optional<size_t> inflate(size_t room);
  size_t inflated_bytes() const;
  int first_row_of(int part) const { return int64_t{chunks_->size.height} * part / kParts; }
  uint32_t checksum_of(int part) const;
  void unfilter_or_decline(FilteredRows rows);

  DecoderContext& context_;
  Inflater& inflater_;
  Encoded encoded_;
  const Chunks* chunks_ = nullptr;
  bool is_checked_ = false;
  FilteredRows rows_{};  // Those that are finished.
  std::array<uint32_t, kParts> index_{};
  Buffer<uint8_t> joined_, inflated_, deinterlaced_;
};

// Returns sample `x` of a row with fewer than 8 bits in each.
inline int packed_sample(const uint8_t* row, ptrdiff_t x, int depth) {
  return row[x * depth / 8] >> (8 - depth - x * depth % 8) & ((1 << depth) - 1);
}

}  // namespace stoker::png
