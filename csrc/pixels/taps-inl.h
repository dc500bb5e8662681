// Pillow's resampling weights. The order of the floating-point operations is Pillow's too, since
// another order could round a weight differently. Loops run across outputs so that they vectorise.

constexpr int kTapGroup = 16;

STOKER_INLINE double sinc(double x) {
  x *= std::numbers::pi;
  return x == 0 ? 1 : std::sin(x) / x;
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

template <Filter kFilter>
STOKER_INLINE void weigh_group(const Axis axis, int first_output, TapGroup& group) {
  double centre[kTapGroup], total[kTapGroup] = {};
  double* const __restrict weights = group.weights;
  for (int i = 0; i < kTapGroup; ++i) {
    centre[i] = (first_output + i + 0.5) * axis.scale;
    const int first = static_cast<int>(centre[i] - axis.support + 0.5);
    const int end = static_cast<int>(centre[i] + axis.support + 0.5);
    group.first[i] = first < 0 ? 0 : first;
    group.count[i] = (end > axis.inputs ? axis.inputs : end) - group.first[i];
  }
  for (int tap = 0; tap < axis.max_taps; ++tap) {
    for (int i = 0; i < kTapGroup; ++i) {
      const double distance = (group.first[i] + tap - centre[i] + 0.5) * axis.inverse_stretch;
      const double weight = filter_weight<kFilter>(distance);
      total[i] += weights[tap * kTapGroup + i] = tap < group.count[i] ? weight : 0;
    }
  }
  for (int tap = 0; tap < axis.max_taps; ++tap) {
    for (int i = 0; i < kTapGroup; ++i) {
      const double weight = weights[tap * kTapGroup + i] / (total[i] == 0 ? 1 : total[i]);
      weights[tap * kTapGroup + i] = weight * (1 << 22) + std::copysign(0.5, weight);
    }
  }
}

STOKER_INLINE TapPair split_weights(int a, int b) {
  return {{static_cast<int16_t>(a), static_cast<int16_t>(b)},
          ByteWeights((a + 32768) >> 16, (b + 32768) >> 16)};
}

template <Filter kFilter>
void compute_taps_for(int from, int to, Range window, Taps& taps) {
  const double scale = static_cast<double>(from) / to, stretch = std::max(scale, 1.0);
  const double support = filter_radius(kFilter) * stretch;
  // One more than the width of the support, for rounding errors at its two ends.
  const int max_taps = round_up(static_cast<int>(2 * support) + 1, 2);
  taps.scratch.resize(size_t(max_taps) * kTapGroup);
  taps.outputs.resize(window.size());
  taps.pairs.resize(size_t(window.size()) * (max_taps / 2));
  TapGroup group{.first = {}, .count = {}, .weights = taps.scratch.data()};
  TapPair* pair = taps.pairs.data();
  for (int done = 0; done < window.size(); done += kTapGroup) {
    weigh_group<kFilter>({from, scale, support, 1 / stretch, max_taps}, window.begin + done, group);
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

// The weights that take `from` pixels to `to`, for the outputs in `window`.
void compute_taps(Filter filter, int from, int to, Range window, Taps& taps) {
  switch (filter) {
    case Filter::kBicubic:
      return compute_taps_for<Filter::kBicubic>(from, to, window, taps);
    case Filter::kBox:
      return compute_taps_for<Filter::kBox>(from, to, window, taps);
    case Filter::kHamming:
      return compute_taps_for<Filter::kHamming>(from, to, window, taps);
    case Filter::kLanczos:
      return compute_taps_for<Filter::kLanczos>(from, to, window, taps);
    default:
      return compute_taps_for<Filter::kBilinear>(from, to, window, taps);
  }
}
