// Pillow's and torch's resampling weights. The order of the floating-point operations is theirs
// too, since another order could round a weight differently.

// Pillow's weights are computed for this many outputs at once, so that the loops vectorise.
constexpr int kTapGroup = 16;

STOKER_INLINE double sinc(double x) {
  x *= std::numbers::pi;
  return x == 0 ? 1 : std::sin(x) / x;
}

// Lanczos's filter to within 1e-13, by a Taylor series that vectorises, as std::sin does not. With
// t = pi x / 3 and s = sin(t) / t, the triple-angle formula makes it s^2 (1 - 4/3 t^2 s^2).
STOKER_INLINE double estimated_lanczos(double x) {
  constexpr double kThird = std::numbers::pi / 3;
  const double square = x * x * (kThird * kThird);
  double s = 1;
  STOKER_UNROLL
  for (int n = 26; n > 0; n -= 2) s = 1 - s * (square * (1. / (n * (n + 1))));
  return square < 9 * kThird * kThird ? s * s * (1 - 4. / 3 * square * s * s) : 0;
}

template <Filter kFilter>
STOKER_INLINE double filter_weight(double x) {
  if (kFilter == Filter::kBox) return x > -0.5 && x <= 0.5 ? 1 : 0;
  if (kFilter == Filter::kLanczos) return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
  x = std::fabs(x);
  if (kFilter == Filter::kBilinear) return x < 1 ? 1 - x : 0;
  if (kFilter == Filter::kHamming)
    return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54f + 0.46f * std::cos(x * std::numbers::pi)) : 0;
  const double inner = (1.5 * x - 2.5) * x * x + 1;
  const double outer = (((x - 5) * x + 8) * x - 4) * -0.5;
  return x < 1 ? inner : x < 2 ? outer : 0;
}

constexpr double filter_radius(Filter filter) {
  return filter == Filter::kBox       ? 0.5
         : filter == Filter::kBicubic ? 2
         : filter == Filter::kLanczos ? 3
                                      : 1;
}

struct Axis {
  int inputs;
  double start;
  double scale;
  double support;
  double inverse_stretch;
  int max_taps;
};

struct TapGroup {
  int first[kTapGroup];
  int count[kTapGroup];
  double* weights;  // max_taps rows of kTapGroup, in units of 2^-22
};

template <double (*kWeight)(double)>
STOKER_INLINE void weigh_group(const Axis axis, int first_output, TapGroup& group) {
  double centre[kTapGroup], total[kTapGroup] = {};
  double* const __restrict weights = group.weights;
  for (int i = 0; i < kTapGroup; ++i) {
    centre[i] = axis.start + (first_output + i + 0.5) * axis.scale;
    const int first = static_cast<int>(centre[i] - axis.support + 0.5);
    const int end = static_cast<int>(centre[i] + axis.support + 0.5);
    group.first[i] = first < 0 ? 0 : first;
    group.count[i] = (end > axis.inputs ? axis.inputs : end) - group.first[i];
  }
  for (int tap = 0; tap < axis.max_taps; ++tap) {
    for (int i = 0; i < kTapGroup; ++i) {
      const double distance = (group.first[i] + tap - centre[i] + 0.5) * axis.inverse_stretch;
      const double weight = kWeight(distance);
      total[i] += weights[tap * kTapGroup + i] = tap < group.count[i] ? weight : 0;
    }
  }
  for (int tap = 0; tap < axis.max_taps; ++tap) {
    for (int i = 0; i < kTapGroup; ++i) {
      const double weight = weights[tap * kTapGroup + i] / (total[i] == 0 ? 1 : total[i]);
      weights[tap * kTapGroup + i] = weight * (1 << kWeightBits) + std::copysign(0.5, weight);
    }
  }
}

// Whether an error far larger than that of `estimated_lanczos` would truncate all weights alike.
STOKER_INLINE bool is_settled(const double* weights, int count) {
  int doubts = 0;
  for (int i = 0; i < count; ++i)
    doubts += static_cast<int>(weights[i] - 1e-5) != static_cast<int>(weights[i] + 1e-5);
  return doubts == 0;
}

template <Filter kFilter>
STOKER_INLINE void weigh_as_pillow(const Axis& axis, int first_output, TapGroup& group) {
  if constexpr (kFilter == Filter::kLanczos) {
    weigh_group<estimated_lanczos>(axis, first_output, group);
    if (is_settled(group.weights, axis.max_taps * kTapGroup)) return;
  }
  weigh_group<filter_weight<kFilter>>(axis, first_output, group);
}

STOKER_INLINE TapPair split_weights(int a, int b) {
  return {{static_cast<int16_t>(a), static_cast<int16_t>(b)},
          ByteWeights((a + 32768) >> 16, (b + 32768) >> 16)};
}

template <Filter kFilter>
void pillow_taps(const ResizeAxis& resize, Range window, Taps& taps) {
  const double scale = resize.scale(), stretch = std::max(scale, 1.0);
  const double support = filter_radius(kFilter) * stretch;
  // One more than the width of the support, for rounding errors at its two ends.
  const int max_taps = round_up(static_cast<int>(2 * support) + 1, 2);
  taps.scratch.resize(size_t(max_taps) * kTapGroup);
  taps.outputs.resize(window.size());
  taps.pairs.resize(size_t(window.size()) * (max_taps / 2));
  TapGroup group{.first = {}, .count = {}, .weights = taps.scratch.data()};
  const Axis axis{resize.from, resize.start, scale, support, 1 / stretch, max_taps};
  TapPair* pair = taps.pairs.data();
  for (int done = 0; done < window.size(); done += kTapGroup) {
    weigh_as_pillow<kFilter>(axis, window.begin + done, group);
    for (int i = 0; i < std::min(kTapGroup, window.size() - done); ++i) {
      for (int tap = 0; tap < max_taps; tap += 2) {
        const double* weight = group.weights + tap * kTapGroup + i;
        pair[tap / 2] =
            split_weights(static_cast<int>(weight[0]), static_cast<int>(weight[kTapGroup]));
      }
      taps.outputs[done + i] = {group.first[i], divide_up(group.count[i], 2)};
      pair += taps.outputs[done + i].pairs;
      taps.inputs.end = group.first[i] + group.count[i];
    }
  }
  taps.inputs.begin = taps.outputs.front().first;
}

// Each output copies one input. torch multiplies in single precision, and Pillow adds up its steps.
void nearest_taps(bool as_torch, const ResizeAxis& axis, Range window, Taps& taps) {
  taps.outputs.clear();
  taps.pairs.assign(window.size(), split_weights(1 << kWeightBits, 0));
  const double step = axis.scale();
  const float torch_step = static_cast<float>(axis.from) / axis.to;
  double position = axis.start + step / 2;
  for (int i = 0; i < window.end; ++i, position += step) {
    const int input = as_torch ? static_cast<int>(i * torch_step) : static_cast<int>(position);
    if (i >= window.begin) taps.outputs.push_back({std::min(input, axis.from - 1), 1});
  }
  taps.inputs = {taps.outputs.front().first, taps.outputs.back().first + 1};
}

// torch's linear or cubic filter along one axis, for uint8 tensors. Its x86 builds fuse the
// multiply-adds that are fused here.
class TorchAxis {
 public:
  TorchAxis(Filter filter, bool antialias, int from, int to)
      : antialias_(antialias),
        radius_(filter == Filter::kBicubic ? 2 : 1),
        inputs_(from),
        scale_(static_cast<double>(from) / to),
        stretch_(antialias ? std::max(scale_, 1.0) : 1) {}

  int max_taps() const { return round_up(static_cast<int>(2 * radius_ * stretch_) + 1, 2); }
  double largest_weight() const { return largest_; }

  // Writes the weights of one output over zeros, and returns the inputs that they apply to.
  STOKER_INLINE Range weigh(int output, double* weights) {
    return antialias_ ? weigh_stretched(output, weights) : weigh_clamped(output, weights);
  }

 private:
  STOKER_INLINE double filter(double x) const {
    x = std::fabs(x);
    if (x >= radius_) return 0;
    if (radius_ == 1) return 1 - x;
    const double a = antialias_ ? -0.5 : -0.75;
    if (x < 1) return std::fma(std::fma(a + 2, x, -(a + 3)) * x, x, 1);
    return std::fma(std::fma(std::fma(a, x, -5 * a), x, 8 * a), x, -4 * a);
  }

  // Taps outside the image are dropped, and the rest are scaled to sum to one.
  STOKER_INLINE Range weigh_stretched(int output, double* weights) {
    const double centre = scale_ * (output + 0.5), support = radius_ * stretch_;
    const Range inputs{std::max(static_cast<int>(centre - support + 0.5), 0),
                       std::min(static_cast<int>(centre + support + 0.5), inputs_)};
    const double inverse_stretch = 1 / stretch_;
    double total = 0;
    for (int i = 0; i < inputs.size(); ++i)
      total += weights[i] = filter((inputs.begin + i - centre + 0.5) * inverse_stretch);
    for (int i = 0; i < inputs.size(); ++i) largest_ = std::max(largest_, weights[i] /= total);
    return inputs;
  }

  // Taps outside the image add their weight to the pixel at the edge.
  STOKER_INLINE Range weigh_clamped(int output, double* weights) {
    double centre = std::fma(scale_, output + 0.5, -0.5);
    if (radius_ == 1) centre = std::max(centre, 0.0);
    const int left = std::min<int>(std::floor(static_cast<float>(centre)), inputs_ - 1);
    const double fraction = std::clamp(centre - left, 0.0, 1.0);
    const Range inputs{std::max(left + 1 - radius_, 0), std::min(left + 1 + radius_, inputs_)};
    for (int offset = 1 - radius_; offset <= radius_; ++offset) {
      double& weight = weights[std::clamp(left + offset, 0, inputs_ - 1) - inputs.begin];
      largest_ = std::max(largest_, weight += filter(offset - fraction));
    }
    return inputs;
  }

  bool antialias_;
  int radius_;
  int inputs_;
  double scale_;
  double stretch_;
  double largest_ = 0;
};

// torch keeps as many fractional bits as let the largest weight of the whole axis fit an int16.
// Scaled up to kWeightBits, its weights give the same sums in the kernels made for Pillow's.
void torch_taps(TorchAxis axis, int to, Range window, Taps& taps) {
  const size_t max_taps = axis.max_taps();
  taps.scratch.assign(to * max_taps, 0);
  taps.outputs.clear();
  for (int i = 0; i < to; ++i) {
    const Range inputs = axis.weigh(i, &taps.scratch[i * max_taps]);
    if (i < window.begin || i >= window.end) continue;
    taps.outputs.push_back({inputs.begin, divide_up(inputs.size(), 2)});
    taps.inputs = {taps.outputs.front().first, inputs.end};
  }
  int bits = 0;
  while (bits < kWeightBits && axis.largest_weight() * (2 << bits) + 0.5 < (1 << 15)) ++bits;
  const double unit = 1 << bits;
  const int widening = 1 << (kWeightBits - bits);
  taps.pairs.clear();
  for (int i = 0; i < window.size(); ++i) {
    const double* weight = &taps.scratch[(window.begin + i) * max_taps];
    for (int pair = 0; pair < taps.outputs[i].pairs; ++pair, weight += 2) {
      const int first = static_cast<int>(weight[0] * unit + std::copysign(0.5, weight[0]));
      const int second = static_cast<int>(weight[1] * unit + std::copysign(0.5, weight[1]));
      taps.pairs.push_back(split_weights(first * widening, second * widening));
    }
  }
}

// Computes the weights for the outputs in `window`. torch resizes only whole axes.
void compute_taps(Filter filter, Resampling resampling, const ResizeAxis& axis, Range window,
                  Taps& taps) {
  const bool antialias = resampling != Resampling::kTorchNoAntialias;
  const bool as_torch = resampling == Resampling::kTorch || !antialias;
  if (filter == Filter::kNearest) return nearest_taps(as_torch, axis, window, taps);
  if (as_torch) return torch_taps({filter, antialias, axis.from, axis.to}, axis.to, window, taps);
  switch (filter) {
    case Filter::kBicubic:
      return pillow_taps<Filter::kBicubic>(axis, window, taps);
    case Filter::kBox:
      return pillow_taps<Filter::kBox>(axis, window, taps);
    case Filter::kHamming:
      return pillow_taps<Filter::kHamming>(axis, window, taps);
    case Filter::kLanczos:
      return pillow_taps<Filter::kLanczos>(axis, window, taps);
    default:
      return pillow_taps<Filter::kBilinear>(axis, window, taps);
  }
}
