// Passing over symbols without their values, with no branch that depends on the picture.

// A bit and a place in one number, so that one addition moves both and one store notes both.
// Places are those of a run in the lockstep decoder, plus a block so that none is negative.
struct Spot {
  static constexpr int kPlaceBits = 16;

  static STOKER_INLINE Spot at(size_t bit, int place) {
    return {bit << kPlaceBits | (place + kBlockSize)};
  }

  STOKER_INLINE size_t bit() const { return both >> kPlaceBits; }
  STOKER_INLINE uint16_t raised_place() const { return static_cast<uint16_t>(both); }
  STOKER_INLINE int next_place() const { return raised_place() - kBlockSize + 1; }
  STOKER_INLINE bool ends_block() const { return both % kBlockSize == kBlockSize - 1; }
  STOKER_INLINE bool ends_run() const { return next_place() >= HuffmanTables::kRunEnd; }

  uint64_t both;
};

// The Huffman tables, cut down to how far each entry moves a spot.
class Strides {
 public:
  explicit Strides(const HuffmanTables& tables) : tables_(tables) {
    for (size_t i = 0; i < tables.entries_used(); ++i) {
      const Entry entry = tables.entry(i);
      moves_[i] = move_of(entry);
      lengths_[i] = static_cast<uint8_t>(bits_used(entry));
      end_masks_[i] = static_cast<uint8_t>(end_mask(entry));
    }
    for (int place = 0; place < HuffmanTables::kRunEnd + kBlockSize; ++place) {
      selectors_[place - 1 + kBlockSize] = tables.selector_at(place);
    }
  }

  // At a long code, or the end of the run, it changes nothing and returns false.
  STOKER_INLINE bool step(Spot& spot, uint64_t& bits) const {
    const size_t selector = selectors_[spot.raised_place()];
    const size_t key = (bits >> (selector & 63)) + selector;
    spot.both = (spot.both + moves_[key]) | end_masks_[key];
    bits <<= lengths_[key];
    return lengths_[key] != 0;
  }

  // False if the bits are no code.
  STOKER_INLINE bool step_long_code(Spot& spot, uint64_t bits) const {
    const Code& code = tables_.code(tables_.component_at(spot.next_place()), spot.ends_block());
    if (!starts_with_code(code, bits)) return false;
    const Entry entry = decode_long_symbol(code, spot.ends_block(), bits);
    spot.both = (spot.both + move_of(entry)) | end_mask(entry);
    return true;
  }

 private:
  static STOKER_INLINE uint32_t move_of(const Entry& entry) {
    return bits_used(entry) << Spot::kPlaceBits | entry.advance;
  }

  const HuffmanTables& tables_;
  Selector selectors_[HuffmanTables::kRunEnd + 2 * kBlockSize];
  uint32_t moves_[HuffmanTables::kMaxEntries];
  uint8_t lengths_[HuffmanTables::kMaxEntries];
  uint8_t end_masks_[HuffmanTables::kMaxEntries];
};
