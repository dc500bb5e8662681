#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "jpeg/header.h"

namespace stoker::jpeg {

// A canonical Huffman code, in the form that decodes symbols of any length.
struct Code {
  // A code of length n, padded to 16 bits, is less than limits[n].
  std::array<int32_t, kMaxCodeLength + 2> limits;
  // Its symbol is symbols[code + offsets[n]].
  std::array<int32_t, kMaxCodeLength + 1> offsets;
  const uint8_t* symbols;
};

// Throws Declined if it is not valid.
Code make_code(CodeSpec spec, bool dc);

// A code with a table that gives one symbol a lookup. It is quick to build, which suits the many
// short scans of a progressive file.
struct TabledCode {
  static constexpr int kKeyBits = 9;

  struct Symbol {
    uint8_t value;
    uint8_t length;  // 0 if the code is longer than the key
  };

  void build(CodeSpec spec, bool dc);

  Code code;
  std::array<Symbol, 1 << kKeyBits> symbols;
};

// What one table lookup decodes: up to two leading coefficients that lie wholly inside the key,
// then one last symbol, of which the key needs only the code and the sign.
struct Entry {
  // The low six bits are 64 less the bits used. Negative if the entry ends the block, and zero if
  // the code is too long for the table.
  int8_t shift;
  // Places from the coefficient before this lookup to that of the last symbol.
  uint8_t advance;
  // The last symbol's value is the used bits, read as a number, plus this, modulo 2^16.
  uint16_t addend;
  // The first two places as int16, with zeros where no leading coefficient goes.
  uint32_t leading;

  static constexpr int8_t shift_for(int length, bool ends_block) {
    return static_cast<int8_t>((ends_block ? 0 : 64) - length);
  }
};

// Entries, kept field by field. The next lookup waits only for the first two fields, and by
// themselves those fit the nearest cache.
template <size_t kCount>
struct Entries {
  Entry operator[](size_t i) const { return {shifts[i], advances[i], addends[i], leadings[i]}; }

  int8_t shifts[kCount];
  uint8_t advances[kCount];
  uint16_t addends[kCount];
  uint32_t leadings[kCount];
};

// No entry uses more bits than this, so one 57-bit read serves kLookupsPerRead lookups.
constexpr int kLookupsPerRead = 3;
constexpr int kMaxEntryBits = 57 / kLookupsPerRead;
constexpr int kLeadingPlaces = 2;

// Names a table: its first entry, chosen so that the low six bits are also the shift that turns 64
// bits of the stream into a key. One load then gives both.
using Selector = uint16_t;

// The lookup tables for one image.
class HuffmanTables {
 public:
  // A component has a table for the start of a block, one for its body, and one without leading
  // coefficients for its last places, where they could run over into the next block.
  enum Part { kStart, kBody, kEnd, kParts };
  static constexpr int kKeyBits[kParts] = {9, 11, 7};
  static constexpr int kFirstEndPlace = kBlockSize - kLeadingPlaces;

  // Tables are displaced by their shift, and filling them may write a few entries too many.
  static constexpr int kGap = 128;
  static constexpr std::array<int, kParts + 1> kPartOffsets = [] {
    std::array<int, kParts + 1> offsets{};
    for (int i = 0; i < kParts; ++i) offsets[i + 1] = offsets[i] + (1 << kKeyBits[i]) + kGap;
    return offsets;
  }();
  static constexpr size_t kMaxEntries = kGap + kMaxComponents * kPartOffsets[kParts];

  // The lockstep decoder and the speculative decoders take at most this many blocks of a stream at
  // a time.
  static constexpr int kRunBlocks = 36;
  static constexpr int kRunEnd = kRunBlocks * kBlockSize;

  // Throws Declined if a code is not valid.
  void build(const Header& header);

  Selector selector(int component, Part part) const { return selector_in(slots_[component], part); }
  Entry entry(size_t index) const { return entries_[index]; }
  size_t entries_used() const { return kGap + slots_used_ * kPartOffsets[kParts]; }
  Entry look_up(size_t selector, uint64_t bits) const {
    return entries_[(bits >> (selector & 63)) + selector];
  }
  const Code& code(int component, bool dc) const { return codes_[slots_[component]][dc]; }

  // The table for each place of a run of MCUs that ends at kRunEnd. Past the end lies a table of
  // empty entries, so that one test finds both a long code and the end of the run.
  Selector selector_at(ptrdiff_t place) const { return run_selectors_[place]; }
  int component_at(ptrdiff_t place) const { return run_components_[place / kBlockSize]; }

 private:
  static constexpr Selector kEmptyTable = 63;

  static constexpr Selector selector_in(int slot, Part part) {
    return static_cast<Selector>(kGap + slot * kPartOffsets[kParts] + kPartOffsets[part] + 64 -
                                 kKeyBits[part]);
  }

  void build_slot(int slot, const Component& component);
  void lay_out_run(const Header& header);

  Entries<kMaxEntries> entries_{};
  std::array<Selector, kRunEnd + kBlockSize> run_selectors_{};
  std::array<uint8_t, kRunBlocks> run_components_{};
  std::array<std::array<Code, 2>, kMaxComponents> codes_{};
  std::array<int, kMaxComponents> slots_{};  // Components with the same codes share tables.
  int slots_used_ = 0;
  // What each slot was last built from. Most encoders use the standard's codes for every image.
  std::array<std::vector<uint8_t>, kMaxComponents> built_from_;
  std::vector<uint8_t> wanted_;
};

}  // namespace stoker::jpeg
