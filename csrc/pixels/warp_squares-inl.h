// Pillow's smooth warps in which each sample has a square of taps of its own, such as a rotation,
// and its perspective.

// An image with each pixel in one integer, so that one load gets a row of taps in all channels.
// It has a margin that repeats its edges.
struct PackedImage {
  const uint32_t* pixels;
  Size size;
  int channels;
  ptrdiff_t stride;

  // Returns the first tap of a sample at offset zero.
  template <int kTaps>
  STOKER_INLINE const uint32_t* first_tap() const {
    return pixels - (kTaps / 2 - 1) * (stride + 1);
  }
};

PackedImage pack_pixels(const Image from, Buffer<uint32_t>& buffer) {
  const auto [width, height] = from.size;
  const Image rgb = from.as_rgb();
  const ptrdiff_t stride = width + 2 * kWarpMargin;
  uint32_t* const pixels =
      buffer.reserve(stride * (height + 2 * kWarpMargin)) + kWarpMargin * (stride + 1);
  for (int y = -kWarpMargin; y < height + kWarpMargin; ++y) {
    const int row = std::clamp(y, 0, height - 1);
    const uint8_t *red = rgb.line(row, 0), *green = rgb.line(row, 1), *blue = rgb.line(row, 2);
    uint32_t* const __restrict to = pixels + y * stride;
    for (int x = 0; x < width; ++x) to[x] = red[x] | green[x] << 8 | blue[x] << 16;
    for (int x = 1; x <= kWarpMargin; ++x) to[-x] = to[0], to[width - 1 + x] = to[width - 1];
  }
  return {pixels, from.size, from.channels, stride};
}

STOKER_INLINE int level_of(uint32_t pixel, int channel) { return pixel >> 8 * channel & 255; }

// The levels of a piece in each channel, before they are clipped.
struct PieceLevels {
  alignas(kMaxVector) int32_t of[kRgb][kWarpPiece];
};

template <int kTaps>
int exact_in_square(const PackedImage& from, const Samples& samples, int i, int c) {
  const uint32_t* taps = from.first_tap<kTaps>() + samples.offsets[i];
  double rows[kTaps];
  for (int y = 0; y < kTaps; ++y, taps += from.stride) {
    rows[y] = between<kTaps>(level_of(taps[0], c), level_of(taps[1], c), level_of(taps[2], c),
                             level_of(taps[3], c), samples.across[i]);
  }
  return int(between<kTaps>(rows[0], rows[1], rows[kTaps - 2], rows[kTaps - 1], samples.down[i]));
}

// Works on a row of taps at a time, since short loops keep more pixels in flight than one long one.
template <int kTaps>
void exact_squares(const PackedImage from, const Samples& samples, int count,
                   PieceLevels& __restrict to) {
  alignas(kMaxVector) uint32_t taps[kTaps][kWarpPiece];
  alignas(kMaxVector) double rows[kRgb][kTaps][kWarpPiece];
  for (int y = 0; y < kTaps; ++y) {
    for (int i = 0; i < count; i += kVectorFloats) {
      const auto row =
          gather_taps<kTaps>(from.first_tap<kTaps>() + y * from.stride, samples.offsets + i);
      for (int x = 0; x < kTaps; ++x) store(taps[x] + i, Vec(row[x]));
    }
    for (int c = 0; c < from.channels; ++c) {
      for (int i = 0; i < count; ++i) {
        rows[c][y][i] = between<kTaps>(level_of(taps[0][i], c), level_of(taps[1][i], c),
                                       level_of(taps[kTaps - 2][i], c),
                                       level_of(taps[kTaps - 1][i], c), samples.across[i]);
      }
    }
  }
  for (int c = 0; c < from.channels; ++c) {
    for (int i = 0; i < count; ++i) {
      to.of[c][i] = int(between<kTaps>(rows[c][0][i], rows[c][1][i], rows[c][kTaps - 2][i],
                                       rows[c][kTaps - 1][i], samples.down[i]));
    }
  }
}

// Returns false if it has given up.
template <int kTaps, int kChannels>
bool estimate_squares(const PackedImage from, const Samples& samples, int count,
                      PieceLevels& __restrict to) {
  alignas(kMaxVector) float across[kWarpPiece], down[kWarpPiece];
  for (int i = 0; i < round_up(count, kVectorBytes); ++i) {
    across[i] = static_cast<float>(samples.across[i]);
    down[i] = static_cast<float>(samples.down[i]);
  }
  int doubts_left = count * kChannels / kSamplesPerDoubt + 1;
  for (int x = 0; x < count; x += kVectorFloats) {
    const SquareEstimate<kTaps, kChannels> estimate(from.first_tap<kTaps>(), from.stride,
                                                    samples.offsets + x, load_floats(across + x),
                                                    load_floats(down + x));
    I32s doubts{};  // a bit for each channel
    STOKER_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      I32s levels;
      doubts |= (estimate.channel(c, levels) != 0) & 1 << c;
      store(to.of[c] + x, Vec(levels));
    }
    if (__builtin_expect(!share_bits(Vec(doubts), Vec(doubts)), true)) continue;
    for (int i = x; i < x + kVectorFloats; ++i) {
      for (unsigned left = doubts[i - x]; left; left &= left - 1) {
        if (--doubts_left < 0) return false;
        const int c = std::countr_zero(left);
        to.of[c][i] = exact_in_square<kTaps>(from, samples, i, c);
      }
    }
  }
  return true;
}

template <int kTaps>
void sample_squares(const PackedImage& from, const Samples& samples, int count, PieceLevels& to) {
  const auto estimate =
      from.channels == 1 ? estimate_squares<kTaps, 1> : estimate_squares<kTaps, kRgb>;
  if (!estimate(from, samples, count, to)) exact_squares<kTaps>(from, samples, count, to);
}

template <int kTaps>
struct SquareSampler {
  void operator()(const Ray& ray, Range run, const Image row) const {
    Samples samples;
    ray.locate<false>(run, static_cast<double>(from.stride), samples);
    PieceLevels levels;
    sample_squares<kTaps>(from, samples, round_up(run.size(), kVectorFloats), levels);
    for (int c = 0; c < from.channels; ++c)
      store_levels(levels.of[c], run.size(), row.line(0, c) + run.begin);
  }

  PackedImage from;
};

// Locates a whole piece of row `y` under a perspective. Outputs that fall outside the input are
// marked, and given the first pixel. One tap means the nearest pixel.
template <int kTaps>
STOKER_INLINE void locate_in_perspective(const PackedImage from, const Warp& warp, int first, int y,
                                         int count, Samples& __restrict to,
                                         int32_t* __restrict is_inside) {
  constexpr double kHalf = kTaps == 1 ? 0 : 0.5;
  constexpr double kAnywhere = 1 / std::numbers::pi;  // A round number would cause doubts.
  const Ray ray(warp.matrix, y);
  const double tilt = warp.tilt->x, row_tilt = warp.tilt->y * (y + 0.5);
  const double width = from.size.width, height = from.size.height, stride = from.stride;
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
void warp_in_perspective(const PackedImage from, const Warp& warp, Image to) {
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
          levels[i] = level_of(from.pixels[samples.offsets[i]], c);
        const int32_t outside = fill[c];
        for (int i = 0; i < count; ++i) levels[i] = is_inside[i] ? levels[i] : outside;
        store_levels(levels, used, to.line(y, c) + x);
      }
    }
  }
}

// The lines of `to` must be padded to whole vectors. With its margin, `image` must have fewer than
// 2^31 pixels.
void warp_squares(const Image image, const Warp& warp, Buffer<uint32_t>& scratch, const Image to) {
  const PackedImage from = pack_pixels(image, scratch);
  if (warp.tilt) {
    if (warp.filter == Filter::kNearest) return warp_in_perspective<1>(from, warp, to);
    if (warp.filter == Filter::kBilinear) return warp_in_perspective<2>(from, warp, to);
    return warp_in_perspective<4>(from, warp, to);
  }
  if (warp.filter == Filter::kBilinear)
    return warp_affine(SquareSampler<2>{from}, from.size, warp, to);
  warp_affine(SquareSampler<4>{from}, from.size, warp, to);
}
