// Pillow's bilinear and bicubic affine transform: where its samples fall, and the case that keeps
// rows. The samples that warp_estimate-inl.h leaves in doubt are worked out in doubles, as Pillow
// does.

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

  // The same, starting from the run of the row before, which is usually close.
  STOKER_INLINE Range inside(Size input, int width, Range before) const {
    const int middle = before.begin + before.size() / 2;
    if (before.size() == 0 || sides(input, middle)) return inside(input, width);
    Range run = before;
    while (sides(input, run.begin)) ++run.begin;
    while (run.begin > 0 && !sides(input, run.begin - 1)) --run.begin;
    while (sides(input, run.end - 1)) --run.end;
    while (run.end < width && !sides(input, run.end)) ++run.end;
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

// With round fractions, many samples are whole numbers. Beyond this share of doubts, it is faster
// to work out all of them in doubles.
constexpr int kSamplesPerDoubt = 8;

template <int kTaps>
STOKER_INLINE double exact_in_row(const uint8_t* taps, double fraction) {
  return between<kTaps, int>(taps[0], taps[1], taps[2], taps[3], fraction);
}

// Works out the samples of one vector that are in doubt, and returns how many there were.
template <int kTaps>
int settle_shifted(const uint8_t* taps, const Ray& ray, Range run, U8s doubts, uint8_t* to) {
  int count = 0;
  for (int i = 0; i < run.size(); ++i) {
    if (!doubts[i]) continue;
    const double place = ray.u(run.begin + i) - 0.5;
    to[i] = clip_to_level(int(exact_in_row<kTaps>(taps + i, place - std::floor(place))));
    ++count;
  }
  return count;
}

// Samples a row that is only shifted, as in a shear or a translation. `from` is placed at the first
// tap of a sample in column zero. Returns false if it has given up.
template <int kTaps>
STOKER_INLINE bool shift_row(const Image from, const Ray& ray, Range run, const Image row) {
  const double start = ray.u(run.begin) - 0.5, fraction = start - std::floor(start);
  // Rounding must not move any later sample to other taps.
  if (!ray.keeps_scale() || fraction < 1e-4 || fraction > 1 - 1e-4) return false;
  const ShiftEstimate<kTaps> estimate(fraction);
  int doubts_left = run.size() * from.channels / kSamplesPerDoubt + 1;
  for (int c = 0; c < from.channels; ++c) {
    const uint8_t* taps = from.line(0, c) + static_cast<int>(std::floor(start));
    uint8_t* const to = row.line(0, c);
    for (int x = run.begin; x < run.end; x += kVectorBytes, taps += kVectorBytes) {
      U8s levels;
      U8s doubts = estimate(taps, levels);
      // What lies beyond the run is kept, without a branch on where it ends.
      const U8s in_run = U8s(byte_places() < uint8_t(std::min(run.end - x, kVectorBytes)));
      store(to + x, Vec((levels & in_run) | (U8s(load(to + x)) & ~in_run)));
      if (__builtin_expect(!share_bits(Vec(doubts), Vec(in_run)), true)) continue;
      doubts &= estimate.differences(taps);
      if (!share_bits(Vec(doubts), Vec(in_run))) continue;
      const Range part{x, std::min(x + kVectorBytes, run.end)};
      if ((doubts_left -= settle_shifted<kTaps>(taps, ray, part, doubts, to + x)) < 0) return false;
    }
  }
  return true;
}

template <int kTaps>
struct RowSampler {
  void operator()(const Ray& ray, Range run, const Image row) const {
    constexpr int kBefore = kTaps / 2 - 1;
    const int y = static_cast<int>(std::floor(ray.v(run.begin) - 0.5));
    if (shift_row<kTaps>(from.window(Box::at(-kBefore, y, from.size)), ray, run, row)) return;
    Samples samples;
    ray.locate<true>(run, static_cast<double>(from.row_stride), samples);
    alignas(kMaxVector) int32_t levels[kWarpPiece];
    for (int c = 0; c < from.channels; ++c) {
      sample_row<kTaps>(from.line(0, c) - kBefore, samples, round_up(run.size(), kVectorBytes),
                        levels);
      store_levels(levels, run.size(), row.line(0, c) + run.begin);
    }
  }

  Image from;
};

// Fills each row, and has `sample(ray, run, row)` write the pieces that fall inside the input.
template <class Sampler>
STOKER_INLINE void warp_affine(const Sampler sample, Size input, const Warp& warp, const Image to) {
  const Colour fill = warp.fill.value_or(Colour{});
  Range inside{};
  for (int y = 0; y < to.size.height; ++y) {
    const Ray ray(warp.matrix, y);
    inside = ray.inside(input, to.size.width, inside);
    for (int c = 0; c < to.channels; ++c) {
      const Vec levels = Vec(U8s{} + fill[c]);
      for (int x = 0; x < to.size.width; x += kVectorBytes) store(to.line(y, c) + x, levels);
    }
    for (int x = inside.begin; x < inside.end; x += kWarpPiece)
      sample(ray, {x, std::min(x + kWarpPiece, inside.end)}, to.rows(y, 1));
  }
}

// This is for a warp that keeps rows. `from` must have a margin that repeats its edges, and be
// under 2 GiB. The lines of `to` must be padded to whole vectors.
void warp_rows(const Image from, const Warp& warp, const Image to) {
  if (warp.filter == Filter::kBilinear)
    return warp_affine(RowSampler<2>{from}, from.size, warp, to);
  warp_affine(RowSampler<4>{from}, from.size, warp, to);
}
