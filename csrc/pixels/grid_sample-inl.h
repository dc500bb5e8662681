// torchvision's affine transform of a tensor, which its AugMix uses for PIL images too. The fused
// multiply-adds are where torch has them on x86. The input must have a black margin.

// One coordinate along an output row, in pixels of the input.
class GridAxis {
 public:
  STOKER_INLINE GridAxis(const double* row, int side, Size output, int y)
      : half_(0.5f * side),
        step_(float(row[0]) / half_),
        down_((y + 0.5f - 0.5f * output.height) * (float(row[1]) / half_)),
        shift_(float(row[2]) / half_),
        first_(0.5f - 0.5f * output.width) {}

  STOKER_INLINE float at(int x) const {
    return __builtin_fmaf((first_ + x) * step_ + down_ + shift_ + 1, half_, -0.5f);
  }

 private:
  float half_, step_, down_, shift_, first_;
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

STOKER_INLINE float is_inside(int i, int side) { return unsigned(i) < unsigned(side) ? 1.f : 0.f; }

template <bool kNearest>
void locate_on_grid(GridAxis across, GridAxis down, Image from, Range run,
                    GridSamples& __restrict to) {
  const auto [width, height] = from.size;
  const auto stride = static_cast<int32_t>(from.row_stride);
  for (int i = 0; i < run.size(); ++i) {
    float x = across.at(run.begin + i), y = down.at(run.begin + i);
    x = smaller<float>(larger<float>(kNearest ? std::nearbyint(x) : x, -kWarpMargin), width);
    y = smaller<float>(larger<float>(kNearest ? std::nearbyint(y) : y, -kWarpMargin), height);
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

void warp_as_tensor(Image from, const Warp& warp, Image to) {
  const auto locate =
      warp.filter == Filter::kNearest ? locate_on_grid<true> : locate_on_grid<false>;
  GridSamples samples;
  for (int y = 0; y < to.size.height; ++y) {
    const GridAxis across(&warp.matrix[0], from.size.width, to.size, y);
    const GridAxis down(&warp.matrix[3], from.size.height, to.size, y);
    for (int x = 0; x < to.size.width; x += kWarpPiece) {
      const Range run{x, std::min(x + kWarpPiece, to.size.width)};
      locate(across, down, from, run, samples);
      for (int c = 0; c < from.channels; ++c)
        sample_on_grid(from, c, samples, warp, run.size(), to.line(y, c) + x);
    }
  }
}
