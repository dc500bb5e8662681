// Pillow's bilinear and bicubic affine transform, and its perspective. The samples that
// warp_estimate-inl.h leaves in doubt are worked out in doubles, as Pillow does. The input must
// have a margin that repeats its edges, and be under 2 GiB.

constexpr int kWarpPiece = 256;

// Where a run of output pixels falls in the input. The last is repeated up to a whole vector.
struct Samples {
  alignas(kMaxVector) int32_t offsets[kWarpPiece];  // of the pixel above and to the left
  alignas(kMaxVector) double across[kWarpPiece];
  alignas(kMaxVector) double down[kWarpPiece];
  bool consecutive;
};

// The input points along one output row.
class Ray {
 public:
  STOKER_INLINE Ray(const Matrix& m, int y) : m_(m), u_(m[1] * (y + 0.5)), v_(m[4] * (y + 0.5)) {}

  STOKER_INLINE double u(int x) const { return m_[0] * (x + 0.5) + u_ + m_[2]; }
  STOKER_INLINE double v(int x) const { return m_[3] * (x + 0.5) + v_ + m_[5]; }

  // Returns the outputs that fall inside the input. Rounding keeps order, so they are one run.
  STOKER_INLINE Range inside(Size input, int width) const {
    Range run{0, width};
    for (int leap = 256; leap > 1 && sides(input, run.begin); leap /= 4) {
      while (run.size() > leap && same_side(input, run.begin, run.begin + leap)) run.begin += leap;
    }
    for (int leap = 256; leap > 1 && sides(input, run.end - 1); leap /= 4) {
      while (run.size() > leap && same_side(input, run.end - 1, run.end - 1 - leap))
        run.end -= leap;
    }
    while (run.size() > 0 && sides(input, run.begin)) ++run.begin;
    while (run.size() > 0 && sides(input, run.end - 1)) --run.end;
    return run;
  }

  // Whether neighbouring outputs are one input apart.
  STOKER_INLINE bool keeps_scale() const { return m_[0] == 1; }

  // In a warp that keeps rows, `down` is left unset.
  template <bool kKeepsRows>
  STOKER_INLINE void locate(Range run, double stride, Samples& __restrict to) const {
    const double first_row = std::floor(v(run.begin) - 0.5);
    for (int i = 0; i < round_up(run.size(), kVectorBytes); ++i) {
      const int output = smaller(run.begin + i, run.end - 1);
      const double x = u(output) - 0.5, y = v(output) - 0.5;
      const double column = std::floor(x), row = kKeepsRows ? first_row : std::floor(y);
      to.across[i] = x - column;
      if (!kKeepsRows) to.down[i] = y - row;
      to.offsets[i] = static_cast<int32_t>(row * stride + column);
    }
    int32_t jumps = !kKeepsRows;
    for (int i = 0; kKeepsRows && i < run.size(); ++i) jumps |= (to.offsets[i] - i) ^ to.offsets[0];
    to.consecutive = jumps == 0;
  }

 private:
  // Returns a bit for each edge of the input that an output lies beyond.
  STOKER_INLINE int sides(Size input, int x) const {
    return (u(x) < 0) | (u(x) < input.width ? 0 : 2) | (v(x) < 0 ? 4 : 0) |
           (v(x) < input.height ? 0 : 8);
  }

  STOKER_INLINE bool same_side(Size input, int a, int b) const {
    return sides(input, a) & sides(input, b);
  }

  const Matrix m_;
  const double u_, v_;
};

// Loads four neighbouring bytes for each sample, so that a tap costs a quarter of a load.
STOKER_INLINE void gather_quads(const uint8_t* from, const int32_t* offsets, int count,
                                uint32_t* __restrict quads) {
  for (int i = 0; i < count; ++i) std::memcpy(quads + i, from + offsets[i], sizeof *quads);
}

// With whole taps, the sums stay whole until they meet the fraction.
template <int kTaps, class T>
STOKER_INLINE double between(T a, T b, T c, T d, double fraction) {
  if (kTaps == 2) return a + (b - a) * fraction;
  const T linear = c - a, square = 2 * (a - b) + c - d, cube = b - a - c + d;
  return b + fraction * (linear + fraction * (square + fraction * cube));
}

template <int kTaps>
STOKER_INLINE double between(uint32_t quad, double fraction) {
  return between<kTaps, int>(quad & 255, quad >> 8 & 255, quad >> 16 & 255, quad >> 24, fraction);
}

STOKER_INLINE void store_levels(const int32_t* values, int count, uint8_t* to) {
  alignas(kMaxVector) uint8_t levels[kWarpPiece];
  for (int i = 0; i < round_up(count, kVectorBytes); ++i) levels[i] = clip_to_level(values[i]);
  for (int i = 0; i < count; i += kVectorBytes) store_first(to + i, load(levels + i), count - i);
}

// `from` is the first tap of a sample at offset zero.
template <int kTaps>
STOKER_INLINE void sample_row(const uint8_t* from, const Samples& samples, int count,
                              int32_t* __restrict to) {
  if (samples.consecutive) {
    alignas(kMaxVector) int32_t taps[kWarpPiece + kVectorBytes];
    for (int i = 0; i < count + kVectorBytes; ++i)
      taps[i] = from[samples.offsets[0] + ptrdiff_t{i}];
    for (int i = 0; i < count; ++i)
      to[i] =
          int(between<kTaps>(taps[i], taps[i + 1], taps[i + 2], taps[i + 3], samples.across[i]));
    return;
  }
  alignas(kMaxVector) uint32_t quads[kWarpPiece];
  gather_quads(from, samples.offsets, count, quads);
  for (int i = 0; i < count; ++i) to[i] = int(between<kTaps>(quads[i], samples.across[i]));
}

// Works on a row of taps at a time, since short loops keep more pixels in flight than one long one.
template <int kTaps>
STOKER_INLINE void sample_square(const uint8_t* from, ptrdiff_t stride, const Samples& samples,
                                 int count, int32_t* __restrict to) {
  alignas(kMaxVector) uint32_t quads[kWarpPiece];
  alignas(kMaxVector) double rows[kTaps][kWarpPiece];
  for (int row = 0; row < kTaps; ++row) {
    gather_quads(from + row * stride, samples.offsets, count, quads);
    for (int i = 0; i < count; ++i) rows[row][i] = between<kTaps>(quads[i], samples.across[i]);
  }
  for (int i = 0; i < count; ++i)
    to[i] = int(between<kTaps>(rows[0][i], rows[1][i], rows[kTaps - 2][i], rows[kTaps - 1][i],
                               samples.down[i]));
}

// With round fractions, many samples are whole numbers. Beyond this share of doubts, it is faster
// to work out all of them in doubles.
constexpr int kSamplesPerDoubt = 8;

template <int kTaps>
STOKER_INLINE double exact_in_row(const uint8_t* taps, double fraction) {
  return between<kTaps, int>(taps[0], taps[1], taps[2], taps[3], fraction);
}

template <int kTaps>
int exact_in_square(const uint8_t* taps, ptrdiff_t stride, double across, double down) {
  double rows[kTaps];
  for (int y = 0; y < kTaps; ++y) rows[y] = exact_in_row<kTaps>(taps + y * stride, across);
  return int(between<kTaps>(rows[0], rows[1], rows[kTaps - 2], rows[kTaps - 1], down));
}

// Samples one channel of a row that is only shifted, as in a shear or a translation. Returns false
// if it has given up.
template <int kTaps>
STOKER_INLINE bool shift_line(const uint8_t* line, const Ray& ray, Range run, uint8_t* to) {
  const double start = ray.u(run.begin) - 0.5, fraction = start - std::floor(start);
  // Rounding must not move any later sample to other taps.
  if (!ray.keeps_scale() || fraction < 1e-4 || fraction > 1 - 1e-4) return false;
  const auto weights = tap_weights<kTaps>(Floats{} + static_cast<float>(fraction));
  const uint8_t* taps = line + static_cast<int>(std::floor(start));
  int doubts_left = run.size() / kSamplesPerDoubt + 1;
  for (int x = run.begin; x < run.end; x += kVectorBytes, taps += kVectorBytes) {
    U8s levels;
    const U8s doubts = estimate_shifted<kTaps>(taps, weights, levels);
    store_first(to + x, Vec(levels), run.end - x);
    if (__builtin_expect(!share_bits(Vec(doubts), Vec(doubts)), true)) continue;
    for (int i = 0; i < std::min(kVectorBytes, run.end - x); ++i) {
      if (!doubts[i]) continue;
      if (--doubts_left < 0) return false;
      const double place = ray.u(x + i) - 0.5;
      to[x + i] = clip_to_level(int(exact_in_row<kTaps>(taps + i, place - std::floor(place))));
    }
  }
  return true;
}

// The levels of a piece in each channel, before they are clipped.
struct PieceLevels {
  alignas(kMaxVector) int32_t of[kRgb][kWarpPiece];
};

// For each vector of samples and each channel, the rows of taps.
template <int kTaps>
using PieceTaps = U32s[kWarpPiece / kVectorFloats][kRgb][kTaps];

template <int kTaps>
STOKER_INLINE void gather_squares(const Image from, const int32_t* offsets, int count,
                                  PieceTaps<kTaps>& to) {
  for (int c = 0; c < from.channels; ++c) {
    const uint8_t* lines[kTaps];
    for (int y = 0; y < kTaps; ++y) lines[y] = from.line(y, c);
    for (int x = 0; x < count; x += kVectorFloats) {
      auto* const quads = reinterpret_cast<uint8_t*>(to[x / kVectorFloats][c]);
      STOKER_UNROLL
      for (int i = 0; i < kVectorFloats; ++i) {
        const ptrdiff_t offset = offsets[x + i];
        STOKER_UNROLL
        for (int y = 0; y < kTaps; ++y)
          std::memcpy(quads + y * kVectorBytes + 4 * i, lines[y] + offset, 4);
      }
    }
  }
}

// `from` is placed at the first tap of a sample at offset zero. Returns false if it has given up.
template <int kTaps>
STOKER_INLINE bool estimate_squares(const Image from, const Samples& samples, int count,
                                    PieceLevels& __restrict to) {
  alignas(kMaxVector) float across[kWarpPiece], down[kWarpPiece];
  for (int i = 0; i < round_up(count, kVectorBytes); ++i) {
    across[i] = static_cast<float>(samples.across[i]);
    down[i] = static_cast<float>(samples.down[i]);
  }
  PieceTaps<kTaps> taps;
  gather_squares<kTaps>(from, samples.offsets, count, taps);
  int doubts_left = count * from.channels / kSamplesPerDoubt + 1;
  for (int x = 0; x < count; x += kVectorFloats) {
    const SquareEstimate<kTaps> estimate(load_floats(across + x), load_floats(down + x));
    for (int c = 0; c < from.channels; ++c) {
      I32s levels;
      const I32s doubts = estimate(taps[x / kVectorFloats][c], levels);
      store(to.of[c] + x, Vec(levels));
      if (__builtin_expect(!share_bits(Vec(doubts), Vec(doubts)), true)) continue;
      for (int i = x; i < x + kVectorFloats; ++i) {
        if (!doubts[i - x]) continue;
        if (--doubts_left < 0) return false;
        to.of[c][i] = exact_in_square<kTaps>(from.line(0, c) + samples.offsets[i], from.row_stride,
                                             samples.across[i], samples.down[i]);
      }
    }
  }
  return true;
}

template <int kTaps>
void sample_squares(Image from, const Samples& samples, int count, PieceLevels& to) {
  constexpr int kBefore = kTaps / 2 - 1;
  from.data = from.line(-kBefore, 0) - kBefore;
  if (estimate_squares<kTaps>(from, samples, count, to)) return;
  for (int c = 0; c < from.channels; ++c) {
    sample_square<kTaps>(from.line(0, c), from.row_stride, samples, round_up(count, kVectorBytes),
                         to.of[c]);
  }
}

template <int kTaps>
void warp_piece(Image from, const Ray& ray, Range run, Image row) {
  Samples samples;
  ray.locate<false>(run, static_cast<double>(from.row_stride), samples);
  PieceLevels levels;
  sample_squares<kTaps>(from, samples, round_up(run.size(), kVectorFloats), levels);
  for (int c = 0; c < from.channels; ++c)
    store_levels(levels.of[c], run.size(), row.line(0, c) + run.begin);
}

// The same for a warp that keeps rows.
template <int kTaps>
void warp_piece_of_row(Image from, const Ray& ray, Range run, Image row) {
  constexpr int kBefore = kTaps / 2 - 1;
  const int y = static_cast<int>(std::floor(ray.v(run.begin) - 0.5));
  int c = 0;
  while (c < from.channels &&
         shift_line<kTaps>(from.line(y, c) - kBefore, ray, run, row.line(0, c)))
    ++c;
  if (c == from.channels) return;
  Samples samples;
  ray.locate<true>(run, static_cast<double>(from.row_stride), samples);
  alignas(kMaxVector) int32_t levels[kWarpPiece];
  for (; c < from.channels; ++c) {
    sample_row<kTaps>(from.line(0, c) - kBefore, samples, round_up(run.size(), kVectorBytes),
                      levels);
    store_levels(levels, run.size(), row.line(0, c) + run.begin);
  }
}

// Locates a whole piece of row `y` under a perspective. Outputs that fall outside the input are
// marked, and given the first pixel. One tap means the nearest pixel.
template <int kTaps>
STOKER_INLINE void locate_in_perspective(Image from, const Warp& warp, int first, int y, int count,
                                         Samples& __restrict to, int32_t* __restrict is_inside) {
  constexpr double kHalf = kTaps == 1 ? 0 : 0.5;
  constexpr double kAnywhere = 1 / std::numbers::pi;  // A round number would cause doubts.
  const Ray ray(warp.matrix, y);
  const double tilt = warp.tilt->x, row_tilt = warp.tilt->y * (y + 0.5);
  const double width = from.size.width, height = from.size.height, stride = from.row_stride;
  for (int i = 0; i < count; ++i) {
    const double divisor = tilt * (first + i + 0.5) + row_tilt + 1;
    const double u = ray.u(first + i) / divisor, v = ray.v(first + i) / divisor;
    const bool inside = (u >= 0) & (u < width) & (v >= 0) & (v < height);
    const double across = inside ? u - kHalf : kAnywhere, down = inside ? v - kHalf : kAnywhere;
    const double column = std::floor(across), row = std::floor(down);
    to.across[i] = across - column;
    to.down[i] = down - row;
    to.offsets[i] = static_cast<int32_t>(row * stride + column);
    is_inside[i] = inside;
  }
}

template <int kTaps>
void warp_in_perspective(Image from, const Warp& warp, Image to) {
  const Colour fill = warp.fill.value_or(Colour{});
  Samples samples;
  PieceLevels piece;
  alignas(kMaxVector) int32_t is_inside[kWarpPiece];
  for (int y = 0; y < to.size.height; ++y) {
    for (int x = 0; x < to.size.width; x += kWarpPiece) {
      const int used = std::min(kWarpPiece, to.size.width - x);
      const int count = round_up(used, kVectorBytes);
      locate_in_perspective<kTaps>(from, warp, x, y, count, samples, is_inside);
      if constexpr (kTaps > 1) sample_squares<kTaps>(from, samples, count, piece);
      for (int c = 0; c < from.channels; ++c) {
        int32_t* const levels = piece.of[c];
        for (int i = 0; kTaps == 1 && i < count; ++i)
          levels[i] = from.line(0, c)[samples.offsets[i]];
        const int32_t outside = fill[c];
        for (int i = 0; i < count; ++i) levels[i] = is_inside[i] ? levels[i] : outside;
        store_levels(levels, used, to.line(y, c) + x);
      }
    }
  }
}

// The lines of `to` must be padded to whole vectors.
void warp_smoothly(const Image from, const Warp& warp, const Image to) {
  if (warp.tilt) {
    if (warp.filter == Filter::kNearest) return warp_in_perspective<1>(from, warp, to);
    if (warp.filter == Filter::kBilinear) return warp_in_perspective<2>(from, warp, to);
    return warp_in_perspective<4>(from, warp, to);
  }
  const auto piece = warp.filter == Filter::kBilinear
                         ? (warp.keeps_rows() ? warp_piece_of_row<2> : warp_piece<2>)
                         : (warp.keeps_rows() ? warp_piece_of_row<4> : warp_piece<4>);
  const Colour fill = warp.fill.value_or(Colour{});
  for (int y = 0; y < to.size.height; ++y) {
    const Ray ray(warp.matrix, y);
    const Range inside = ray.inside(from.size, to.size.width);
    for (int c = 0; c < from.channels; ++c) {
      for (int x = 0; x < to.size.width; x += kVectorBytes)
        store(to.line(y, c) + x, Vec(U8s{} + fill[c]));
    }
    for (int x = inside.begin; x < inside.end; x += kWarpPiece)
      piece(from, ray, {x, std::min(x + kWarpPiece, inside.end)}, to.rows(y, 1));
  }
}
