// The two passes of a resize, in the integer arithmetic that Pillow and torch share.
//
// Both are weighted sums of whole lines. The horizontal pass transposes a strip first, which makes
// it work alike for every scale and filter, with no shuffle tables to prepare.

constexpr int kStripRows = kTileSide * kLanes;

// The running sum for the bytes in one half of each lane.
template <int kHalf>
struct WeightedSum {
  STOKER_INLINE WeightedSum(Vec a, Vec b, const TapPair& weights) {
    const BytePairs pixels = pair_bytes<kHalf>(a, b);
    high = dot(pixels, weights.high);
    low = dot(pair_words(pixels), weights.low);
    finish_sums(high, low);
  }

  STOKER_INLINE void add(Vec a, Vec b, const TapPair& weights) {
    const BytePairs pixels = pair_bytes<kHalf>(a, b);
    high = add16(high, dot(pixels, weights.high));
    low = add_dot(low, pair_words(pixels), weights.low);
    finish_sums(high, low);
  }

  // (sum + 2^21) >> 22. The low 16 bits of the sum cannot affect it.
  STOKER_INLINE Vec rounded() const { return scale16(add16(high, narrow<16>(low)), 1 << 9); }

  Vec high;
  Sums low;
};

// gcc would otherwise unroll the inner loop into the outer, and run out of registers.
STOKER_INLINE void blend_lines(const uint8_t* from, ptrdiff_t stride, const TapPair* weights,
                               int pairs, ptrdiff_t length, uint8_t* __restrict to) {
  for (ptrdiff_t x = 0; x < length; x += kVectorBytes) {
    const uint8_t* line = from + x;
    WeightedSum<0> front(load(line), load(line + stride), weights[0]);
    WeightedSum<1> back(load(line), load(line + stride), weights[0]);
    STOKER_KEEP_LOOP
    for (int i = 1; i < pairs; ++i) {
      line += 2 * stride;
      front.add(load(line), load(line + stride), weights[i]);
      back.add(load(line), load(line + stride), weights[i]);
    }
    store(to + x, pack_bytes(front.rounded(), back.rounded()));
  }
}

// This is for two weights whose low parts cancel, as they do when the weights sum to one. The low
// sum is then a single product, and everything stays in words.
template <int kHalf>
STOKER_INLINE Vec interpolate(Vec a, Vec b, TapPair weights) {
  const BytePairs pixels = pair_bytes<kHalf>(a, b);
  const Vec low = scale_down16(dot(pixels, ByteWeights(-1, 1)), weights.low.second);
  return scale16(add16(dot(pixels, weights.high), low), 1 << 9);
}

STOKER_INLINE void interpolate_lines(const uint8_t* from, ptrdiff_t stride, TapPair weights,
                                     ptrdiff_t length, uint8_t* __restrict to) {
  for (ptrdiff_t x = 0; x < length; x += kVectorBytes) {
    const Vec a = load(from + x), b = load(from + stride + x);
    store(to + x, pack_bytes(interpolate<0>(a, b, weights), interpolate<1>(a, b, weights)));
  }
}

// Line 0 of `from` is input `origin`. Returns the weights that follow those of the outputs.
STOKER_INLINE const TapPair* resample_lines(const uint8_t* from, ptrdiff_t from_stride, int origin,
                                            std::span<const Taps::Output> outputs,
                                            const TapPair* weights, ptrdiff_t length, uint8_t* to,
                                            ptrdiff_t to_stride) {
  for (const auto [first, pairs] : outputs) {
    const uint8_t* lines = from + (first - origin) * from_stride;
    // The usual counts get loops of their own, with the weights in registers.
    if (pairs == 1 && weights->low.first == -weights->low.second) {
      interpolate_lines(lines, from_stride, *weights, length, to);
    } else if (pairs == 2) {
      blend_lines(lines, from_stride, weights, 2, length, to);
    } else if (pairs == 3) {
      blend_lines(lines, from_stride, weights, 3, length, to);
    } else {
      blend_lines(lines, from_stride, weights, pairs, length, to);
    }
    weights += pairs;
    to += to_stride;
  }
  return weights;
}

// The vertical pass. Both images must have the same line_stride.
void resample_rows(Image from, const Taps& taps, Image to) {
  const ptrdiff_t length = (from.channels - 1) * from.line_stride + from.size.width;
  resample_lines(from.data, from.row_stride, taps.inputs.begin, taps.outputs, taps.pairs.data(),
                 length, to.data, to.row_stride);
}

// Returns the top left corners of a strip's bands: 16 rows of one channel, which fill one lane when
// transposed. Lanes beyond a short strip's last band repeat it.
template <int kCount>
STOKER_INLINE std::array<uint8_t*, kRgb * kLanes> bands_of(Image strip, int count) {
  std::array<uint8_t*, kRgb * kLanes> bands;
  for (int i = 0; i < kRgb * kLanes; ++i) {
    const int band = std::min(i, count - 1);
    bands[i] = strip.line(band / kCount * kTileSide, band % kCount);
  }
  return bands;
}

constexpr int kColumnBytes = kRgb * kVectorBytes;

// Transposes 8 rows of 16 bytes in each lane into 8 vectors that each hold two half columns.
STOKER_INLINE void transpose_half(Vec (&v)[8]) {
  zip_halves<1>(v);
  zip_halves<1>(v);
  zip_halves<1>(v);
}

// Transposes the 16 x 16 bytes in each lane. Going by halves keeps AVX2 within its 16 registers.
template <class Rows, class Columns>
STOKER_INLINE void transpose_tile(const Rows& from, const Columns& to) {
  Vec top[8], bottom[8];
  STOKER_UNROLL
  for (int i = 0; i < 8; ++i) top[i] = from.get(i);
  transpose_half(top);
  STOKER_UNROLL
  for (int i = 0; i < 8; ++i) bottom[i] = from.get(8 + i);
  transpose_half(bottom);
  STOKER_UNROLL
  for (int i = 0; i < 8; ++i) {
    to.set(2 * i, zip<8, 0>(top[i], bottom[i]));
    to.set(2 * i + 1, zip<8, 1>(top[i], bottom[i]));
  }
}

struct TileRows {
  STOKER_INLINE TileRows(uint8_t* const* bands, int x, ptrdiff_t row_stride) : stride(row_stride) {
    for (int lane = 0; lane < kLanes; ++lane) corners[lane] = bands[lane] + x;
  }
  STOKER_INLINE Vec get(int y) const { return load_lanes(corners, y * stride); }
  STOKER_INLINE void set(int y, Vec v) const { store_lanes(corners, y * stride, v); }

  uint8_t* corners[kLanes];
  ptrdiff_t stride;
};

struct TileColumns {
  STOKER_INLINE Vec get(int x) const { return load(first + x * kColumnBytes); }
  STOKER_INLINE void set(int x, Vec v) const { store(first + x * kColumnBytes, v); }

  uint8_t* first;
};

// The horizontal pass, for at most kStripRows rows. It writes whole tiles.
//
// A wide strip is done in pieces, so that its transposed columns stay in the cache. Inputs that the
// next piece needs too are moved to the front.
void resample_columns(Image from, const Taps& taps, Image to, Buffer<uint8_t>& scratch) {
  constexpr int kPieceColumns = 512;
  const int pieces = divide_up(std::max(from.size.width, to.size.width), kPieceColumns);
  const int step = round_up(divide_up(to.size.width, pieces), kTileSide);
  const size_t input_columns = round_up(from.size.width, kTileSide) + 1;
  uint8_t* const output = scratch.reserve((step + input_columns) * kColumnBytes);
  uint8_t* const input = output + step * kColumnBytes;
  const int band_count = divide_up(from.size.height, kTileSide) * from.channels;
  const int vectors = divide_up(band_count, kLanes);
  const bool grey = from.channels == 1;
  const auto from_bands = grey ? bands_of<1>(from, band_count) : bands_of<kRgb>(from, band_count);
  const auto to_bands = grey ? bands_of<1>(to, band_count) : bands_of<kRgb>(to, band_count);

  const TapPair* weights = taps.pairs.data();
  Range held{0, 0};  // The columns of `from` that are in `input`.
  for (int done = 0; done < to.size.width; done += step) {
    const auto outputs =
        std::span(taps.outputs).subspan(done, std::min(step, to.size.width - done));
    const int first = std::min(outputs.front().first - taps.inputs.begin, held.end);
    const int needed = outputs.back().first + 2 * outputs.back().pairs - taps.inputs.begin;
    const int end = std::max(held.end, round_up(std::min(needed, from.size.width), kTileSide));
    std::memmove(input, input + size_t(first - held.begin) * kColumnBytes,
                 size_t(held.end - first) * kColumnBytes);
    for (int i = 0; i < vectors; ++i) {
      for (int x = held.end; x < end; x += kTileSide) {
        transpose_tile(TileRows(&from_bands[i * kLanes], x, from.row_stride),
                       TileColumns{input + size_t(x - first) * kColumnBytes + i * kVectorBytes});
      }
    }
    held = {first, end};
    const int origin = taps.inputs.begin + first;
    if (vectors == kRgb) {
      weights = resample_lines(input, kColumnBytes, origin, outputs, weights, kColumnBytes, output,
                               kColumnBytes);
    } else {
      weights = resample_lines(input, kColumnBytes, origin, outputs, weights,
                               vectors * kVectorBytes, output, kColumnBytes);
    }
    for (int i = 0; i < vectors; ++i) {
      for (int x = 0; x < std::ssize(outputs); x += kTileSide) {
        transpose_tile(TileColumns{output + size_t(x) * kColumnBytes + i * kVectorBytes},
                       TileRows(&to_bands[i * kLanes], done + x, to.row_stride));
      }
    }
  }
}
