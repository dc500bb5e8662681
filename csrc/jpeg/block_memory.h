#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "jpeg/header.h"

namespace stoker::jpeg {

// What the first symbol of a block of a sequential file gives.
struct __attribute__((may_alias)) BlockNote {
  int16_t dc;    // the difference from the component's last block
  uint16_t bit;  // the low bits of where the block starts in its stream
};

// Memory for blocks of coefficients, and for a note on each.
//
// Offsets count coefficients from `data()`. The notes come first, in such a place that the offset
// of a block, shifted by kNoteShift, is that of its note. Offset 0 belongs to no block.
class BlockMemory {
 public:
  static constexpr int kNoteShift = 5;

  // Makes room for one more block as well, which a decoder may overwrite.
  void reserve(int blocks) {
    note_blocks_ = (blocks + 1) / ((1 << kNoteShift) - 1) + 1;
    buffer_.reserve(offset_of(blocks + 1));
  }

  int16_t* data() const { return buffer_.data(); }
  int offset_of(int block) const { return (note_blocks_ + block) * kBlockSize; }
  int16_t* block(int number) const { return data() + offset_of(number); }
  BlockNote* note(int block) const {
    return reinterpret_cast<BlockNote*>(data() + (offset_of(block) >> kNoteShift));
  }

 private:
  Buffer<int16_t> buffer_;
  int note_blocks_ = 0;
};

}  // namespace stoker::jpeg
