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

// Calls `take(i, a, b)` with the sums of outputs i and i + 4, for each i under 4.
template <class Take>
STOKER_INLINE void transform_line(const Vec (&v)[kBlockSide], int start, Take take) {
  const WordPairs v04 = pair_words(v[0], v[4]), v26 = pair_words(v[2], v[6]);
  const WordPairs v13 = pair_words(v[1], v[3]), v57 = pair_words(v[5], v[7]);
  STOKER_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Sums flat = add_dot(splat_sums(start), v04,
                              i == 0 ? WordWeights{8192, 8192} : WordWeights{8192, -8192});
    const Sums curved = dot(v26, i == 0 ? WordWeights{10703, 4433} : WordWeights{4433, -10704});
    const Sums outer_even = add_sums(flat, curved), inner_even = subtract_sums(flat, curved);
    const Sums outer_odd = add_dot(dot(v13, kOddWeights[i][0]), v57, kOddWeights[i][1]);
    const Sums inner_odd = add_dot(dot(v13, kOddWeights[3 - i][0]), v57, kOddWeights[3 - i][1]);
    take(i, add_sums(outer_even, outer_odd), subtract_sums(inner_even, inner_odd));
    take(3 - i, add_sums(inner_even, inner_odd), subtract_sums(outer_even, outer_odd));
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
    transform_line(v, 1 << 10, [&](int y, Sums top, Sums bottom) __attribute__((always_inline)) {
      const Vec a = rows[y * kBlockSide + x] = narrow<11>(top);
      const Vec b = rows[(y + 4) * kBlockSide + x] = narrow<11>(bottom);
      spread = bit_or(spread, bit_or(add16(a, splat16(8192)), add16(b, splat16(8192))));
    });
  }
  return spread;
}

STOKER_INLINE void transform_rows(const Vec* rows, uint8_t* const* pixels, ptrdiff_t stride) {
  for (int y = 0; y < kBlockSide; ++y) {
    Vec v[kBlockSide];
    STOKER_UNROLL
    for (int x = 0; x < kBlockSide; ++x) v[x] = rows[y * kBlockSide + x];
    // This adds 128 to each result, and a half for rounding. Results have 18 fractional bits.
    v[0] = add16(v[0], splat16(257 << 4));
    Vec bytes[4];
    transform_line(v, 0, [&](int x, Sums left, Sums right) __attribute__((always_inline)) {
      bytes[x] = pack_bytes(zip_narrowed<18, 0>(left, right), zip_narrowed<18, 1>(left, right));
    });
    // From a vector for each x and x + 4 to a lane of 16 pixels for each pair.
    zip_halves<1>(bytes);
    zip_halves<1>(bytes);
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
