#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "jpeg/block_memory.h"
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

  // A coefficient, or else a run of zeros or of empty blocks. It is all zeros for what the table
  // lacks.
  struct Symbol {
    uint8_t run;
    uint8_t total;  // the bits of the code and the value, or 0 if it is no coefficient
    // The value is those bits plus this, modulo 2^16. For the others, it is the code's length.
    uint16_t addend;

    static constexpr Symbol of(int word, int length, int symbol, bool dc, bool negative) {
      const int run = symbol >> 4, size = symbol & 15;
      if (!dc && size == 0) return {uint8_t(run), 0, uint16_t(length)};
      const int lowest = negative ? 1 - (1 << size) : 0;
      return {uint8_t(run), uint8_t(length + size), uint16_t(lowest - (word << size))};
    }
  };

  // The table leaves out values of more than `max_size` bits.
  void build(CodeSpec spec, bool dc, int max_size);

  Code code;
  std::array<Symbol, 1 << kKeyBits> symbols;
};

// What one table lookup decodes: a symbol, of which the key needs only the code and the sign, or a
// coefficient that lies wholly inside the key and then such a symbol. The second is either the very
// next coefficient or the end of the block, so all that an entry gives fits two neighbouring
// places.
struct Entry {
  // The lowest bit of each field.
  static constexpr int kUnused = 0;    // 32 less the bits used
  static constexpr int kRun = 6;       // the zeros that are passed first
  static constexpr int kIsPair = 10;   // whether there are two coefficients
  static constexpr int kEndMask = 11;  // 63 if it ends the block
  static constexpr int kAdvance = 17;  // The next place is (place | end mask) + advance.
  // The offset to store at is shifted by this: to the note for a DC value, or to 0 for nothing.
  static constexpr int kShift = 26;

  // Neither uses any bits. The first is for a symbol that the tables lack, and the second for one
  // that is to be looked up among the long codes.
  static constexpr uint32_t kMissing = 32;
  static constexpr uint32_t kLong = kMissing | 32u << kShift;

  uint32_t fields;
  // The two places, as one number, are the used bits, shifted by 16 for a pair, plus this.
  uint32_t addend;

  // The entry for one symbol, whose code is `word`. The sign is that of the value after the code.
  static constexpr Entry of(int word, int length, int symbol, bool dc, bool negative) {
    const int run = symbol >> 4, size = symbol & 15;
    const bool ends_block = !dc && size == 0 && run != 15;
    const uint32_t lowest = negative && size ? (1 << 16) + 1 - (1 << size) : 0;
    const uint32_t move = ends_block ? (kBlockSize - 1) << kEndMask | 1 << kAdvance
                                     : run << kRun | (run + 1) << kAdvance;
    return {(32 - length - size) | move | (dc ? BlockMemory::kNoteShift << kShift : 0),
            lowest - (static_cast<uint32_t>(word) << size)};
  }
};

// One 57-bit read serves three lookups. That for a long code follows one that uses no bits.
constexpr int kLookupsPerRead = 3;
constexpr int kMaxEntryBits = 16;
constexpr int kMaxLongEntryBits = 57 - (kLookupsPerRead - 1) * kMaxEntryBits;

// The lookup tables for one image, in one array. Entry 0 is Entry::kLong.
class HuffmanTables {
 public:
  // A component has a table for the start of a block, one for its body, and one of single symbols
  // for its last places, where a second symbol might belong to the next block. The table of long
  // codes has only the keys that start with kLongOnes ones, as nearly all such codes do.
  enum Part { kStart, kBody, kEnd, kLong, kParts };
  static constexpr int kKeyBits[kParts] = {9, 10, 9, 17};
  static constexpr int kLongOnes = 5;
  static constexpr int kFirstEndPlace = kBlockSize - 4;

  static constexpr std::array<int, kParts> kFirstKeys = {
      0, 0, 0, ((1 << kLongOnes) - 1) << (kKeyBits[kLong] - kLongOnes)};

  // Where each part's key 0 is among a component's entries, and then their number. The low five
  // bits are also the shift that turns 32 bits of the stream into a key. The gaps take what filling
  // a table writes too many.
  static constexpr std::array<int, kParts + 1> kOffsets = [] {
    std::array<int, kParts + 1> offsets{};
    for (int i = 0; i < kParts; ++i) {
      offsets[i] = offsets[kParts] + 32 - kKeyBits[i] - kFirstKeys[i];
      offsets[kParts] += (1 << kKeyBits[i]) - kFirstKeys[i] + 32;
    }
    return offsets;
  }();

  // Components with the same codes share a slot of 2^kSlotBits entries.
  static constexpr int kSlotBits = 13;
  static_assert(kOffsets[kParts] <= 1 << kSlotBits);

  // Throws Declined if a code is not valid.
  void build(const Header& header);

  const Entry* entries() const { return entries_; }
  int slot_of(int component) const { return slots_[component]; }
  const Code& code(int component, bool dc) const { return codes_[slots_[component]][dc]; }

 private:
  void build_slot(int slot, const Component& component);

  Entry entries_[kMaxComponents << kSlotBits];
  std::array<std::array<Code, 2>, kMaxComponents> codes_{};
  std::array<int, kMaxComponents> slots_{};
  // What each slot was last built from. Most encoders use the standard's codes for every image.
  std::array<std::vector<uint8_t>, kMaxComponents> built_from_;
  std::vector<uint8_t> wanted_;
};

}  // namespace stoker::jpeg
