// Normal noise for erasing. Each value is a function of a key and its index, with nothing but
// correctly rounded arithmetic, so it vectorises and is the same everywhere.

STOKER_INLINE uint32_t scramble32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

// With the mantissa m brought near one, log m = 2 atanh((m - 1) / (m + 1)).
STOKER_INLINE float natural_log(float x) {
  const int32_t bits = std::bit_cast<int32_t>(x), exponent = (bits - 0x3F3504F3) >> 23;
  const float mantissa = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float t = (mantissa - 1) / (mantissa + 1), t2 = t * t;
  return exponent * 0.69314718f + 2 * t * (1 + t2 * (1.f / 3 + t2 * (1.f / 5 + t2 * (1.f / 7))));
}

template <size_t kCount>
STOKER_INLINE float polynomial(const float (&coefficients)[kCount], float x) {
  float value = 0;
  STOKER_UNROLL
  for (size_t i = 0; i < kCount; ++i) value = value * x + coefficients[i];
  return value;
}

// The inverse error function of x is x times a polynomial of w = -log(1 - x^2), or in the tails of
// its root. From M. Giles, "Approximating the erfinv function" (2011).
constexpr float kTailsStart = 5;

STOKER_INLINE float inverse_erf_in_centre(float x, float w) {
  constexpr float kCentre[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                               -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                               -0.00417768164f,  0.246640727f,    1.50140941f};
  return x * polynomial(kCentre, w - 2.5f);
}

STOKER_INLINE float inverse_erf_in_tails(float x, float w) {
  constexpr float kTails[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                              -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                              0.00943887047f,   1.00167406f,     2.83297682f};
  return x * polynomial(kTails, std::sqrt(w) - 3);
}

// Each stage is a loop of its own, since short loops keep more values in flight than one long one.
void normal_noise(uint64_t key, uint32_t first, int count, float* __restrict to) {
  constexpr int kPiece = 256;
  constexpr float kRootTwo = 1.41421356f;
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  alignas(kMaxVector) float x[kPiece], w[kPiece];
  for (; count > 0; count -= kPiece, first += kPiece, to += kPiece) {
    const int used = std::min(count, kPiece), rounded = round_up(used, kVectorFloats);
    for (int i = 0; i < rounded; ++i) {
      const uint32_t bits = scramble32(scramble32(low + first + i) ^ high);
      x[i] = ((static_cast<int32_t>(bits) >> 7) | 1) * 0x1p-24f;  // uniform in (-1, 1)
    }
    for (int i = 0; i < rounded; ++i) w[i] = -natural_log((1 - x[i]) * (1 + x[i]));
    for (int i = 0; i < used; ++i) to[i] = kRootTwo * inverse_erf_in_centre(x[i], w[i]);
    for (int start = 0; start < used; start += kVectorFloats) {
      const Vec in_tails = Vec(load_floats(w + start) >= kTailsStart);  // one value in 300
      if (!share_bits(in_tails, in_tails)) continue;
      for (int i = start; i < std::min(start + kVectorFloats, used); ++i) {
        if (w[i] >= kTailsStart) to[i] = kRootTwo * inverse_erf_in_tails(x[i], w[i]);
      }
    }
  }
}
