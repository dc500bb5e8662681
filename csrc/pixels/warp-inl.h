// Pillow's bilinear and bicubic affine transform. It truncates doubles, so no shorter arithmetic
// gives its bytes. The input must have a margin that repeats its edges, and be under 2 GiB.

constexpr int kWarpPiece = 256;

// Where a run of output pixels falls in the input.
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

  // The outputs that fall inside the input. Rounding keeps order, so they are one run.
  STOKER_INLINE Range inside(Size input, int width) const {
    Range run{0, width};
    while (run.begin < run.end && !hits(input, run.begin)) ++run.begin;
    while (run.begin < run.end && !hits(input, run.end - 1)) --run.end;
    return run;
  }

  STOKER_INLINE void locate(int first, int count, double stride, Samples& __restrict to) const {
    for (int i = 0; i < count; ++i) {
      const double x = u(first + i) - 0.5, y = v(first + i) - 0.5;
      const double column = std::floor(x), row = std::floor(y);
      to.across[i] = x - column;
      to.down[i] = y - row;
      to.offsets[i] = static_cast<int32_t>(row * stride + column);
    }
    int32_t jumps = 0;
    for (int i = 0; i < count; ++i) jumps |= (to.offsets[i] - i) ^ to.offsets[0];
    to.consecutive = jumps == 0;
  }

 private:
  STOKER_INLINE bool hits(Size input, int x) const {
    return u(x) >= 0 && u(x) < input.width && v(x) >= 0 && v(x) < input.height;
  }

  const Matrix m_;
  const double u_, v_;
};

// Four neighbouring bytes for each sample, so that a tap costs a quarter of a load.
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

// `from` is the first tap of a sample at offset zero.
template <int kTaps>
STOKER_INLINE void sample_row(const uint8_t* from, const Samples& samples, int count,
                              int32_t* __restrict to) {
  alignas(kMaxVector) uint32_t quads[kWarpPiece];
  if (samples.consecutive) {
    const uint8_t* const taps = from + samples.offsets[0];
    for (int i = 0; i < count; ++i)
      quads[i] = taps[i] | taps[i + 1] << 8 | taps[i + 2] << 16 | uint32_t{taps[i + 3]} << 24;
  } else {
    gather_quads(from, samples.offsets, count, quads);
  }
  for (int i = 0; i < count; ++i) to[i] = int(between<kTaps>(quads[i], samples.across[i]));
}

template <int kTaps>
STOKER_INLINE void sample_square(const uint8_t* from, ptrdiff_t stride, const Samples& samples,
                                 int count, int32_t* __restrict to) {
  alignas(kMaxVector) uint32_t quads[kTaps][kWarpPiece];
  for (int row = 0; row < kTaps; ++row)
    gather_quads(from + row * stride, samples.offsets, count, quads[row]);
  for (int i = 0; i < count; ++i) {
    double rows[4] = {};
    STOKER_UNROLL
    for (int row = 0; row < kTaps; ++row)
      rows[row] = between<kTaps>(quads[row][i], samples.across[i]);
    to[i] = int(between<kTaps>(rows[0], rows[1], rows[2], rows[3], samples.down[i]));
  }
}

template <int kTaps>
void warp_piece(Image from, const Samples& samples, bool keeps_rows, Image to) {
  constexpr int kBefore = kTaps / 2 - 1;
  const int count = to.size.width;
  alignas(kMaxVector) int32_t values[kWarpPiece];
  for (int c = 0; c < kChannels; ++c) {
    if (keeps_rows) {
      sample_row<kTaps>(from.line(0, c) - kBefore, samples, count, values);
    } else {
      sample_square<kTaps>(from.line(-kBefore, c) - kBefore, from.row_stride, samples, count,
                           values);
    }
    uint8_t* const __restrict line = to.line(0, c);
    for (int i = 0; i < count; ++i) line[i] = clip_to_level(values[i]);
  }
}

void warp_smoothly(Image from, const Warp& warp, Image to) {
  const auto piece = warp.filter == Filter::kBilinear ? warp_piece<2> : warp_piece<4>;
  const Colour fill = warp.fill.value_or(Colour{});
  Samples samples;
  for (int y = 0; y < to.size.height; ++y) {
    const Ray ray(warp.matrix, y);
    const Range inside = ray.inside(from.size, to.size.width);
    for (int c = 0; c < kChannels; ++c) std::memset(to.line(y, c), fill[c], to.size.width);
    for (int x = inside.begin; x < inside.end; x += kWarpPiece) {
      const int count = std::min(kWarpPiece, inside.end - x);
      ray.locate(x, count, static_cast<double>(from.row_stride), samples);
      piece(from, samples, warp.keeps_rows(), to.window({{x, x + count}, {y, y + 1}}));
    }
  }
}
