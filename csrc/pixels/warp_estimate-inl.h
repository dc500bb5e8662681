// Estimates the samples of Pillow's smooth warps in floats or integers, several times faster than
// in its doubles. Pillow truncates, so an estimate settles the level unless it is close to a whole
// number. Equal taps settle it too, since Pillow then gives their level. The rest are left in
// doubt.

// More than the error of an estimate in floats: under 6e-4 for 4 x 4 taps, and less for fewer.
constexpr float kWarpError = 0x1p-10f;

template <int kTaps>
using TapWeights = std::array<Floats, kTaps>;

template <int kTaps>
STOKER_INLINE TapWeights<kTaps> tap_weights(Floats fraction) {
  const Floats rest = 1 - fraction;
  if constexpr (kTaps == 2) {
    return {rest, fraction};
  } else {
    const Floats before = fraction * rest * rest, after = fraction * rest * fraction;
    return {-before, rest + before, fraction + after, -after};
  }
}

STOKER_INLINE I32s truncated(Floats values) { return __builtin_convertvector(values, I32s); }

// Estimates kVectorBytes neighbouring samples that share one fraction. With one set of weights for
// all, the integer sums of a resize are faster than floats, and closer.
template <int kTaps>
class ShiftEstimate {
 public:
  // The weights sum to one, so that equal taps give their own level.
  STOKER_INLINE explicit ShiftEstimate(double fraction) {
    const auto fixed = [](double x) { return static_cast<int>(x * (1 << kWeightBits) + 0.5); };
    const double rest = 1 - fraction;
    const int second = fixed(fraction), first = (1 << kWeightBits) - second;
    if constexpr (kTaps == 2) {
      pairs_[0] = split_weights(first, second);
    } else {
      const int before = fixed(fraction * rest * rest), after = fixed(fraction * rest * fraction);
      pairs_[0] = split_weights(-before, first + before);
      pairs_[1] = split_weights(second + after, -after);
    }
  }

  // `from` is the first tap of the first sample. Returns bytes that are not zero where the sample
  // is close to a whole number.
  STOKER_INLINE U8s operator()(const uint8_t* from, U8s& levels) const {
    const Half front = half<0>(from), back = half<1>(from);
    levels = to_bytes(front.levels, back.levels);
    return U8s(to_bytes(front.fractions, back.fractions) == 0);
  }

  // Returns bytes that are not zero where a sample's taps differ.
  static STOKER_INLINE U8s differences(const uint8_t* from) {
    U8s found{};
    for (int tap = 1; tap < kTaps; ++tap) found |= U8s(load(from + tap)) ^ U8s(load(from));
    return found;
  }

 private:
  // Each of three rounded factors is off by at most half a unit, and weighs a difference of levels.
  static constexpr int kErrorBits = 9;
  static constexpr int kHighBits = kWeightBits - 16, kLowBits = 16 - (kErrorBits + 1);

  static constexpr uint16_t kFraction = (1 << (kHighBits + kLowBits)) - 1;

  struct Half {
    U16s levels, fractions;  // The fractions are in units of twice the error.
  };

  template <int kHalf>
  STOKER_INLINE Half half(const uint8_t* from) const {
    WeightedSum<kHalf> sum(load(from), load(from + 1), pairs_[0]);
    if constexpr (kTaps == 4) sum.add(load(from + 2), load(from + 3), pairs_[1]);
    const Vec low = narrow<kErrorBits + 1>(add_sums(sum.low, splat_sums(1 << kErrorBits)));
    const U16s fine = (U16s(sum.high) << kLowBits) + U16s(low);
    return {U16s(shift_right16<kHighBits>(add16(sum.high, shift_right16<kLowBits>(low)))),
            fine & kFraction};
  }

  TapPair pairs_[kTaps / 2];
};

// One row of the taps of kVectorFloats samples, as packed pixels.
template <int kTaps>
using TapRow = std::array<U32s, kTaps>;

// Loads the taps of each sample at once, and transposes them so that a vector holds one tap of all.
template <int kTaps>
STOKER_INLINE TapRow<kTaps> gather_taps(const uint32_t* pixels, const int32_t* offsets) {
  Vec v[4];
  STOKER_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t* firsts[kLanes];
    STOKER_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) firsts[lane] = pixels + offsets[4 * lane + i];
    v[i] = load_lanes(firsts, 0);
  }
  transpose(v);
  TapRow<kTaps> taps;
  STOKER_UNROLL
  for (int i = 0; i < kTaps; ++i) taps[i] = U32s(v[i]);
  return taps;
}

// Estimates kVectorFloats samples that each have a square of taps of their own. A channel is
// converted where it lies in the pixel, and scaled down at the end.
template <int kTaps, int kChannels>
class SquareEstimate {
 public:
  // `pixels` is the first tap of a sample at offset zero.
  STOKER_INLINE SquareEstimate(const uint32_t* pixels, ptrdiff_t stride, const int32_t* offsets,
                               Floats across, Floats down) {
    const auto across_weights = tap_weights<kTaps>(across), down_weights = tap_weights<kTaps>(down);
    U32s first{};
    STOKER_UNROLL
    for (int y = 0; y < kTaps; ++y) {
      const TapRow<kTaps> taps = gather_taps<kTaps>(pixels + y * stride, offsets);
      if (y == 0) first = taps[0];
      STOKER_UNROLL
      for (int x = 0; x < kTaps; ++x) differences_ |= taps[x] ^ first;
      STOKER_UNROLL
      for (int c = 0; c < kChannels; ++c)
        sums_[c] = multiply_add(weighed(taps, c, across_weights), down_weights[y], sums_[c]);
    }
  }

  // The levels are not clipped. Returns a value that is not zero for those in doubt.
  STOKER_INLINE I32s channel(int c, I32s& levels) const {
    const Floats sum = multiply_add(sums_[c], Floats{} + 1.f / (1 << 8 * c), Floats{} + kWarpError);
    levels = truncated(sum);
    return (levels ^ truncated(sum - 2 * kWarpError)) & (only(differences_, c) != 0);
  }

 private:
  static STOKER_INLINE I32s only(U32s pixels, int c) { return I32s(pixels & 0xFFu << 8 * c); }

  static STOKER_INLINE Floats weighed(const TapRow<kTaps>& taps, int c,
                                      const TapWeights<kTaps>& weights) {
    Floats sum = __builtin_convertvector(only(taps[0], c), Floats) * weights[0];
    STOKER_UNROLL
    for (int x = 1; x < kTaps; ++x)
      sum = multiply_add(__builtin_convertvector(only(taps[x], c), Floats), weights[x], sum);
    return sum;
  }

  Floats sums_[kChannels] = {};
  U32s differences_{};
};
