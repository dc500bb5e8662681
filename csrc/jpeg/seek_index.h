#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "jpeg/header.h"

// The seek index of a JPEG. Nothing in the file marks where a block's bits begin, so the first read
// goes through the whole scan and records checkpoints. Later reads start from those, and decode
// only the blocks under their window.
//
// The stored form is the checkpoints in order, eight little-endian bytes each, and nothing else.

namespace stoker::jpeg {

// All that is needed to start decoding at an MCU: where it is, and the DC values before it.
// In a sequential file, the position counts the bits of the scan as the file has them. In a
// progressive file it counts those of one scan without its stuffed bytes, and a scan of AC
// coefficients has what is left of its run of empty blocks in place of the DC values.
struct Checkpoint {
  static constexpr int kPositionBits = 28;
  static constexpr int kMaxDc = 2047;

  uint64_t bit : kPositionBits;  // It wraps around in a scan of over 32 MiB.
  int64_t y : 12;
  int64_t cb : 12;
  int64_t cr : 12;
};
static_assert(sizeof(Checkpoint) == 8);

// Checkpoints every few MCUs along every row, and one at the end of the scan.
// A progressive file has one for each scan instead, at the start of every few rows.
// That a file has an index also means that its whole scan was found to be valid.
class SeekIndex {
 public:
  // The spacing, in MCUs, is the smallest whose index fits `max_bytes`; at worst one for each row.
  // It follows from the header and `max_bytes`, so it is not stored.
  void lay_out(const Header& header, size_t max_bytes);

  std::span<Checkpoint> checkpoints() { return checkpoints_; }

  // Returns the stored form, to save or to load into.
  std::span<uint8_t> bytes() {
    return {reinterpret_cast<uint8_t*>(checkpoints_.data()),
            checkpoints_.size() * sizeof(Checkpoint)};
  }

  int spacing() const { return spacing_; }

  // Returns the checkpoint at MCU `column * spacing()`. One column past a row's last is the next
  // row's first.
  Checkpoint at(int row, int column) const { return checkpoints_[size_t(row) * columns_ + column]; }

  // Finds where the positions of a sequential file's checkpoints wrap around, for `bit_at`.
  void find_wraps(const Header& header);

  // Returns the whole position of `at(row, column)`.
  size_t bit_at(int row, int column) const {
    const size_t index = size_t(row) * columns_ + column;
    const size_t wraps = std::ranges::upper_bound(wraps_, index) - wraps_.begin();
    return wraps << Checkpoint::kPositionBits | checkpoints_[index].bit;
  }

  // Returns the checkpoints of a progressive file at MCU row `group * spacing()`.
  std::span<Checkpoint> of_scans(int group) {
    return std::span(checkpoints_).subspan(size_t(group) * columns_, columns_);
  }

 private:
  void lay_out_by_scans(const Header& header, size_t max_bytes);

  std::vector<Checkpoint> checkpoints_;
  std::vector<size_t> wraps_;  // the first checkpoint after each wrap
  int spacing_ = 0;
  int columns_ = 0;
};

}  // namespace stoker::jpeg
