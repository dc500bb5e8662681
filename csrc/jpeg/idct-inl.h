// libjpeg's accurate integer inverse DCT, bit for bit.
//
// A vector holds one coefficient of many blocks. Undoing the zigzag order is then only a choice of
// vector, and nothing is transposed between the two passes.

constexpr int kGroupPairs = 4 * kLanes;

// The zigzag place of each coefficient, row by row.
constexpr std::array<uint8_t, kBlockSize> kZigzag = [] {
  std::array<uint8_t, kBlockSize> places{};
  uint8_t place = 0;
  for (int diagonal = 0; diagonal < 2 * kBlockSide - 1; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      const int y = diagonal % 2 ? i : diagonal - i, x = diagonal - y;
      if (x < kBlockSide && y < kBlockSide) places[y * kBlockSide + x] = place++;
    }
  }
  return places;
}();

// libjpeg's butterflies multiplied out: the weights, with 13 fractional bits, that inputs 1 and 3,
// and 5 and 7, have in each of the first four outputs.
constexpr WordWeights kOddWeights[4][2] = {{{11363, 9633}, {6437, 2260}},
                                           {{9633, -2259}, {-11362, -6436}},
                                           {{6437, -11362}, {2261, 9633}},
                                           {{2260, -6436}, {9633, -11363}}};

template <int kShift>
STOKER_INLINE void transform_line(Vec (&v)[kBlockSide], int offset) {
  const Sums start = splat_sums((2 * offset + 1) << (kShift - 1));
  const WordPairs v04 = pair_words(v[0], v[4]), v26 = pair_words(v[2], v[6]);
  const WordPairs v13 = pair_words(v[1], v[3]), v57 = pair_words(v[5], v[7]);
  STOKER_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Sums flat =
        add_dot(start, v04, i == 0 ? WordWeights{8192, 8192} : WordWeights{8192, -8192});
    const Sums curved = dot(v26, i == 0 ? WordWeights{10703, 4433} : WordWeights{4433, -10704});
    STOKER_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int out = side == 0 ? i : 3 - i;
      const Sums even = side == 0 ? add_sums(flat, curved) : subtract_sums(flat, curved);
      const Sums odd = add_dot(dot(v13, kOddWeights[out][0]), v57, kOddWeights[out][1]);
      v[out] = narrow<kShift>(add_sums(even, odd));
      v[7 - out] = narrow<kShift>(subtract_sums(even, odd));
    }
  }
}

// Gathers and dequantises a group. Words 2i and 2i + 1 of lane l are pair i * kLanes + l.
STOKER_INLINE void gather_coefficients(const int16_t* const* left, const int16_t* const* right,
                                       const int16_t* quantisers, Vec* zigzag) {
  for (int first = 0; first < kBlockSize; first += 8) {
    const Vec factors = load_each_lane(quantisers + first);
    Vec v[8];
    STOKER_UNROLL
    for (int i = 0; i < 8; ++i) {
      v[i] = multiply16(load_lanes((i % 2 ? right : left) + i / 2 * kLanes, first), factors);
    }
    transpose(v);
    STOKER_UNROLL
    for (int i = 0; i < 8; ++i) zigzag[first + i] = v[i];
  }
}

// Returns a vector whose top two bits are clear if all results are in [-8192, 8192).
STOKER_INLINE Vec transform_columns(const Vec* zigzag, Vec* rows) {
  Vec spread = splat16(0);
  for (int x = 0; x < kBlockSide; ++x) {
    Vec v[kBlockSide];
    STOKER_UNROLL
    for (int y = 0; y < kBlockSide; ++y) v[y] = zigzag[kZigzag[y * kBlockSide + x]];
    transform_line<11>(v, 0);
    STOKER_UNROLL
    for (int y = 0; y < kBlockSide; ++y) {
      rows[y * kBlockSide + x] = v[y];
      spread = bit_or(spread, add16(v[y], splat16(8192)));
    }
  }
  return spread;
}

STOKER_INLINE void transform_rows(const Vec* rows, uint8_t* const* pixels, ptrdiff_t stride) {
  for (int y = 0; y < kBlockSide; ++y) {
    Vec v[kBlockSide];
    STOKER_UNROLL
    for (int x = 0; x < kBlockSide; ++x) v[x] = rows[y * kBlockSide + x];
    transform_line<18>(v, 128);
    // From a vector for each x to a lane of 16 pixels for each pair.
    Vec bytes[4];
    STOKER_UNROLL
    for (int x = 0; x < 4; ++x) bytes[x] = pack_bytes(v[x], v[x + 4]);
    zip_halves<1>(bytes);
    zip_halves<1>(bytes);
    zip_halves<4>(bytes);
    STOKER_UNROLL
    for (int i = 0; i < 4; ++i) store_lanes(pixels + i * kLanes, y * stride, bytes[i]);
  }
}

// Returns false if values are so large that libjpeg's 16-bit sums might wrap around, which each of
// its ports does in its own way. No encoded picture comes near that.
bool inverse_dct(const BlockPairs& pairs, const int16_t* quantisers, ptrdiff_t stride) {
  Vec spread = splat16(0);
  for (size_t first = 0; first < pairs.count; first += kGroupPairs) {
    Vec zigzag[kBlockSize], rows[kBlockSize];
    gather_coefficients(pairs.left + first, pairs.right + first, quantisers, zigzag);
    spread = bit_or(spread, transform_columns(zigzag, rows));
    transform_rows(rows, pairs.pixels + first, stride);
  }
  return !share_bits(spread, splat16(-16384));
}
