// Pillow's bilinear and bicubic affine transform, and its perspective. It truncates doubles, so no
// shorter arithmetic gives its bytes. The input must have a margin that repeats its edges, and be
// under 2 GiB.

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
    constexpr int kLeap = 16;
    while (run.size() > kLeap && same_side(input, run.begin, run.begin + kLeap)) run.begin += kLeap;
    while (run.size() > kLeap && same_side(input, run.end - 1, run.end - 1 - kLeap))
      run.end -= kLeap;
    while (run.size() > 0 && sides(input, run.begin)) ++run.begin;
    while (run.size() > 0 && sides(input, run.end - 1)) --run.end;
    return run;
  }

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
  uint8_t levels[kWarpPiece];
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

template <int kTaps, bool kKeepsRows>
void warp_piece(Image from, const Ray& ray, Range run, Image row) {
  constexpr int kBefore = kTaps / 2 - 1;
  const int count = round_up(run.size(), kVectorBytes);
  Samples samples;
  ray.locate<kKeepsRows>(run, static_cast<double>(from.row_stride), samples);
  alignas(kMaxVector) int32_t values[kWarpPiece];
  for (int c = 0; c < from.channels; ++c) {
    if (kKeepsRows) {
      sample_row<kTaps>(from.line(0, c) - kBefore, samples, count, values);
    } else {
      sample_square<kTaps>(from.line(-kBefore, c) - kBefore, from.row_stride, samples, count,
                           values);
    }
    store_levels(values, run.size(), row.line(0, c) + run.begin);
  }
}

// Locates a whole piece of row `y` under a perspective. Outputs that fall outside the input are
// marked, and given the first pixel. One tap means the nearest pixel.
template <int kTaps>
STOKER_INLINE void locate_in_perspective(Image from, const Warp& warp, int first, int y, int count,
                                         Samples& __restrict to, int32_t* __restrict is_inside) {
  constexpr double kHalf = kTaps == 1 ? 0 : 0.5;
  const Ray ray(warp.matrix, y);
  const double tilt = warp.tilt->x, row_tilt = warp.tilt->y * (y + 0.5);
  const double width = from.size.width, height = from.size.height, stride = from.row_stride;
  for (int i = 0; i < count; ++i) {
    const double divisor = tilt * (first + i + 0.5) + row_tilt + 1;
    const double u = ray.u(first + i) / divisor, v = ray.v(first + i) / divisor;
    const bool inside = (u >= 0) & (u < width) & (v >= 0) & (v < height);
    const double across = inside ? u - kHalf : 0, down = inside ? v - kHalf : 0;
    const double column = std::floor(across), row = std::floor(down);
    to.across[i] = across - column;
    to.down[i] = down - row;
    to.offsets[i] = static_cast<int32_t>(row * stride + column);
    is_inside[i] = inside;
  }
}

template <int kTaps>
void warp_in_perspective(Image from, const Warp& warp, Image to) {
  constexpr int kBefore = kTaps / 2 - 1;
  const Colour fill = warp.fill.value_or(Colour{});
  Samples samples;
  alignas(kMaxVector) int32_t is_inside[kWarpPiece], values[kWarpPiece];
  for (int y = 0; y < to.size.height; ++y) {
    for (int x = 0; x < to.size.width; x += kWarpPiece) {
      const int used = std::min(kWarpPiece, to.size.width - x);
      const int count = round_up(used, kVectorBytes);
      locate_in_perspective<kTaps>(from, warp, x, y, count, samples, is_inside);
      for (int c = 0; c < from.channels; ++c) {
        if constexpr (kTaps == 1) {
          for (int i = 0; i < count; ++i) values[i] = from.line(0, c)[samples.offsets[i]];
        } else {
          sample_square<kTaps>(from.line(-kBefore, c) - kBefore, from.row_stride, samples, count,
                               values);
        }
        const int32_t outside = fill[c];
        for (int i = 0; i < count; ++i) values[i] = is_inside[i] ? values[i] : outside;
        store_levels(values, used, to.line(y, c) + x);
      }
    }
  }
}

void warp_smoothly(Image from, const Warp& warp, Image to) {
  if (warp.tilt) {
    if (warp.filter == Filter::kNearest) return warp_in_perspective<1>(from, warp, to);
    if (warp.filter == Filter::kBilinear) return warp_in_perspective<2>(from, warp, to);
    return warp_in_perspective<4>(from, warp, to);
  }
  const auto piece = warp.filter == Filter::kBilinear
                         ? (warp.keeps_rows() ? warp_piece<2, true> : warp_piece<2, false>)
                         : (warp.keeps_rows() ? warp_piece<4, true> : warp_piece<4, false>);
  const Colour fill = warp.fill.value_or(Colour{});
  for (int y = 0; y < to.size.height; ++y) {
    const Ray ray(warp.matrix, y);
    const Range inside = ray.inside(from.size, to.size.width);
    for (int c = 0; c < from.channels; ++c) std::memset(to.line(y, c), fill[c], to.size.width);
    for (int x = inside.begin; x < inside.end; x += kWarpPiece)
      piece(from, ray, {x, std::min(x + kWarpPiece, inside.end)}, to.rows(y, 1));
  }
}
