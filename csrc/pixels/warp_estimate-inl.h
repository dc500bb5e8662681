// Estimates the samples of Pillow's smooth warps in floats, which is several times faster than its
// doubles. Pillow truncates, so an estimate settles the level unless it is close to a whole number.
// Equal taps settle it too, since Pillow then gives their level. The rest are left in doubt.

// More than the error of an estimate: under 6e-4 for 4 x 4 taps, and less for fewer.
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

// Estimates kVectorBytes neighbouring samples that share one fraction. `from` is the first tap of
// the first. Returns bytes that are not zero where the level is in doubt.
template <int kTaps>
STOKER_INLINE U8s estimate_shifted(const uint8_t* from, const TapWeights<kTaps>& weights,
                                   U8s& levels) {
  const Floats start = Floats{} + kWarpError;
  Floats a = start, b = start, c = start, d = start;
  U8s differences{};
  STOKER_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    const U8s taps = U8s(load(from + tap));
    const U16s front = to_words<0>(taps), back = to_words<1>(taps);
    a = multiply_add(to_floats<0>(front), weights[tap], a);
    b = multiply_add(to_floats<1>(front), weights[tap], b);
    c = multiply_add(to_floats<0>(back), weights[tap], c);
    d = multiply_add(to_floats<1>(back), weights[tap], d);
    differences |= taps ^ U8s(load(from));
  }
  constexpr float kSpread = 2 * kWarpError;
  levels = to_bytes(to_words(a, b), to_words(c, d));
  const U8s least =
      to_bytes(to_words(a - kSpread, b - kSpread), to_words(c - kSpread, d - kSpread));
  return smaller(differences, U8s(levels ^ least));
}

// Estimates kVectorFloats samples that each have a square of taps of their own.
template <int kTaps>
class SquareEstimate {
 public:
  STOKER_INLINE SquareEstimate(Floats across, Floats down)
      : across_(tap_weights<kTaps>(across)), down_(tap_weights<kTaps>(down)) {
    // The middle bytes of a row of taps are converted where they are, without a shift.
    across_[1] *= 0x1p-8f;
    if constexpr (kTaps == 4) across_[2] *= 0x1p-16f;
  }

  // `rows` has each row of taps as the bytes of an integer. The levels are not clipped. Returns a
  // value that is not zero for those in doubt.
  STOKER_INLINE I32s operator()(const U32s* rows, I32s& levels) const {
    // Shifting the first row by one tap changes it unless its taps are equal.
    U32s differences = (rows[0] ^ rows[0] >> 8) & (kUsedBits >> 8);
    Floats sum = multiply_add(weighed(rows[0]), down_[0], Floats{} + kWarpError);
    STOKER_UNROLL
    for (int y = 1; y < kTaps; ++y) {
      sum = multiply_add(weighed(rows[y]), down_[y], sum);
      differences |= rows[y] ^ rows[0];
    }
    levels = truncated(sum);
    return (levels ^ truncated(sum - 2 * kWarpError)) & ((differences & kUsedBits) != 0);
  }

 private:
  static constexpr uint32_t kUsedBits = kTaps == 2 ? 0xFFFF : 0xFFFFFFFF;

  static STOKER_INLINE Floats as_floats(U32s values) {
    return __builtin_convertvector(I32s(values), Floats);
  }

  STOKER_INLINE Floats weighed(U32s taps) const {
    Floats sum = as_floats(taps & 0xFF) * across_[0];
    sum = multiply_add(as_floats(taps & 0xFF00), across_[1], sum);
    if constexpr (kTaps == 4) {
      sum = multiply_add(as_floats(taps & 0xFF0000), across_[2], sum);
      sum = multiply_add(as_floats(taps >> 24), across_[3], sum);
    }
    return sum;
  }

  TapWeights<kTaps> across_, down_;
};
