// A table of 256 bytes for both x86 widths, whose shuffle looks up only 16.
//
// A shuffle gives zero for a negative index. Counting down by 16 from a level therefore picks up
// the rows at and below its own, and each row is stored as its difference from the one before.
// Both halves of the table are looked up with the low seven bits, and the top bit picks one.
class ByteTable {
 public:
  STOKER_INLINE explicit ByteTable(const uint8_t* bytes) {
    for (int i = 0; i < 16; ++i) {
      rows_[i] = load_each_lane(bytes + 16 * i);
      if (i % 8) rows_[i] = bit_xor(rows_[i], load_each_lane(bytes + 16 * (i - 1)));
    }
  }

  STOKER_INLINE Vec look_up(Vec levels) const {
    using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));
    Vec indices = Vec(SignedBytes(levels) & 127);
    Vec low = shuffle(rows_[0], indices), high = shuffle(rows_[8], indices);
    STOKER_UNROLL
    for (int i = 1; i < 8; ++i) {
      indices = subtract_saturating8(indices, splat16(0x1010));
      low = bit_xor(low, shuffle(rows_[i], indices));
      high = bit_xor(high, shuffle(rows_[8 + i], indices));
    }
    return Vec(SignedBytes(levels) < 0 ? SignedBytes(high) : SignedBytes(low));
  }

 private:
  Vec rows_[16];
};
