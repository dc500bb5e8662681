// A table of 256 bytes for both x86 widths, whose shuffle looks up only 16.
//
// A shuffle gives zero for a negative index. Counting down by 16 from a level therefore picks up
// the rows at and below its own, and each row is stored as its difference from the one before.
class ByteTable {
 public:
  STOKER_INLINE explicit ByteTable(const uint8_t* bytes) {
    for (int i = 0; i < 16; ++i) {
      rows_[i] = load_each_lane(bytes + 16 * i);
      if (i % 8) rows_[i] = bit_xor(rows_[i], load_each_lane(bytes + 16 * (i - 1)));
    }
  }

  STOKER_INLINE Vec look_up(Vec levels) const {
    Vec low = levels, high = bit_xor(levels, splat16(static_cast<int16_t>(0x8080)));
    Vec result = splat16(0);
    STOKER_UNROLL
    for (int i = 0; i < 8; ++i) {
      result = bit_xor(result, bit_xor(shuffle(rows_[i], low), shuffle(rows_[8 + i], high)));
      low = subtract_saturating8(low, splat16(0x1010));
      high = subtract_saturating8(high, splat16(0x1010));
    }
    return result;
  }

 private:
  Vec rows_[16];
};
