// torchvision's affine and perspective transforms of a tensor, which its AugMix uses for PIL images
// too. torch makes the grid by a matrix product, whose rounding depends on the CPU. Here that
// product has no fused multiply-adds, and the rest has them where torch does on x86. The input must
// have a black margin.

// One coordinate along an output row of an affine transform, in pixels of the input.
class AffineAxis {
 public:
  // `axis` is 0 for x and 1 for y, and `side` is the input's along it.
  STOKER_INLINE AffineAxis(const Warp& warp, int axis, int side, Size output, int y)
      : half_(0.5f * side),
        step_(float(warp.matrix[3 * axis]) / half_),
        down_((y + 0.5f - 0.5f * output.height) * (float(warp.matrix[3 * axis + 1]) / half_)),
        shift_(float(warp.matrix[3 * axis + 2]) / half_),
        first_(0.5f - 0.5f * output.width) {}

  STOKER_INLINE float at(int x) const {
    return __builtin_fmaf((first_ + x) * step_ + down_ + shift_ + 1, half_, -0.5f);
  }

 private:
  float half_, step_, down_, shift_, first_;
};

// The same for a perspective, whose output has the size of its input.
class PerspectiveAxis {
 public:
  STOKER_INLINE PerspectiveAxis(const Warp& warp, int axis, int side, Size, int y)
      : half_(0.5f * side),
        step_(float(warp.matrix[3 * axis]) / half_),
        down_((y + 0.5f) * (float(warp.matrix[3 * axis + 1]) / half_)),
        shift_(float(warp.matrix[3 * axis + 2]) / half_),
        tilt_(float(warp.tilt->x)),
        row_tilt_((y + 0.5f) * float(warp.tilt->y)) {}

  STOKER_INLINE float at(int x) const {
    const float centre = x + 0.5f;
    const float grid = (centre * step_ + down_ + shift_) / (centre * tilt_ + row_tilt_ + 1) - 1;
    return __builtin_fmaf(grid + 1, half_, -0.5f);
  }

 private:
  float half_, step_, down_, shift_, tilt_, row_tilt_;
};

struct GridSamples {
  alignas(kMaxVector) int32_t offsets[kWarpPiece];
  alignas(kMaxVector) float weights[4][kWarpPiece];
  alignas(kMaxVector) float coverage[kWarpPiece];  // how much of a sample is inside the input

  STOKER_INLINE float sum(int i, float a, float b, float c, float d) const {
    const float top = __builtin_fmaf(b, weights[1][i], a * weights[0][i]);
    return __builtin_fmaf(d, weights[3][i], __builtin_fmaf(c, weights[2][i], top));
  }
};

// A coordinate that is not a number lands in the margin too.
STOKER_INLINE float within_margin(float coordinate, int side) {
  return smaller<float>(larger<float>(coordinate, -kWarpMargin), side);
}

STOKER_INLINE float is_inside(int i, int side) { return unsigned(i) < unsigned(side) ? 1.f : 0.f; }

template <class Axis>
STOKER_INLINE void locate_on_grid(Axis across, Axis down, Image from, Range run,
                                  GridSamples& __restrict to) {
  const auto [width, height] = from.size;
  const auto stride = static_cast<int32_t>(from.row_stride);
  for (int i = 0; i < run.size(); ++i) {
    const float x = within_margin(across.at(run.begin + i), width);
    const float y = within_margin(down.at(run.begin + i), height);
    const int column = int(std::floor(x)), row = int(std::floor(y));
    const float right = x - column, lower = y - row;
    to.offsets[i] = row * stride + column;
    to.weights[0][i] = (1 - lower) * (1 - right);
    to.weights[1][i] = (1 - lower) * right;
    to.weights[2][i] = lower * (1 - right);
    to.weights[3][i] = lower * right;
    const float west = is_inside(column, width), east = is_inside(column + 1, width);
    const float north = is_inside(row, height), south = is_inside(row + 1, height);
    to.coverage[i] = to.sum(i, north * west, north * east, south * west, south * east);
  }
}

STOKER_INLINE void sample_on_grid(Image from, int channel, const GridSamples& samples,
                                  const Warp& warp, int count, uint8_t* __restrict to) {
  alignas(kMaxVector) uint32_t top[kWarpPiece], bottom[kWarpPiece];
  gather_quads(from.line(0, channel), samples.offsets, count, top);
  gather_quads(from.line(1, channel), samples.offsets, count, bottom);
  alignas(kMaxVector) float levels[kWarpPiece];
  for (int i = 0; i < count; ++i) {
    levels[i] = samples.sum(i, int(top[i] & 255), int(top[i] >> 8 & 255), int(bottom[i] & 255),
                            int(bottom[i] >> 8 & 255));
  }
  const float fill = warp.fill.value_or(Colour{})[channel];
  const float* const part = samples.coverage;
  if (warp.fill && warp.arithmetic == Arithmetic::kTensorV1) {
    for (int i = 0; i < count; ++i) levels[i] = levels[i] * part[i] + (1 - part[i]) * fill;
  } else if (warp.fill) {
    for (int i = 0; i < count; ++i) levels[i] = (levels[i] - fill) * part[i] + fill;
  }
  for (int i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(int(std::nearbyint(levels[i])));
}

template <class Axis>
STOKER_INLINE void sample_nearest(Axis across, Axis down, Image from, Colour fill, Range run,
                                  Image row) {
  const auto [width, height] = from.size;
  const auto stride = static_cast<int32_t>(from.row_stride);
  alignas(kMaxVector) int32_t offsets[kWarpPiece];  // A negative one is outside the input.
  for (int i = 0; i < run.size(); ++i) {
    const int x = int(within_margin(std::nearbyint(across.at(run.begin + i)), width));
    const int y = int(within_margin(std::nearbyint(down.at(run.begin + i)), height));
    const bool inside = (unsigned(x) < unsigned(width)) & (unsigned(y) < unsigned(height));
    offsets[i] = inside ? y * stride + x : -1;
  }
  for (int c = 0; c < from.channels; ++c) {
    const uint8_t* const source = from.line(0, c);
    uint8_t* const __restrict to = row.line(0, c) + run.begin;
    for (int i = 0; i < run.size(); ++i) to[i] = offsets[i] < 0 ? fill[c] : source[offsets[i]];
  }
}

template <class Axis>
void warp_on_grid(Image from, const Warp& warp, Image to) {
  GridSamples samples;
  for (int y = 0; y < to.size.height; ++y) {
    const Axis across(warp, 0, from.size.width, to.size, y);
    const Axis down(warp, 1, from.size.height, to.size, y);
    for (int x = 0; x < to.size.width; x += kWarpPiece) {
      const Range run{x, std::min(x + kWarpPiece, to.size.width)};
      if (warp.filter == Filter::kNearest) {
        sample_nearest(across, down, from, warp.fill.value_or(Colour{}), run, to.rows(y, 1));
        continue;
      }
      locate_on_grid(across, down, from, run, samples);
      for (int c = 0; c < from.channels; ++c)
        sample_on_grid(from, c, samples, warp, run.size(), to.line(y, c) + x);
    }
  }
}

void warp_as_tensor(Image from, const Warp& warp, Image to) {
  (warp.tilt ? warp_on_grid<PerspectiveAxis> : warp_on_grid<AffineAxis>)(from, warp, to);
}
