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

// From M. Giles, "Approximating the erfinv function" (2011).
STOKER_INLINE float inverse_erf(float x) {
  constexpr float kCentre[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                               -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                               -0.00417768164f,  0.246640727f,    1.50140941f};
  constexpr float kTails[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                              -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                              0.00943887047f,   1.00167406f,     2.83297682f};
  const float w = -natural_log((1 - x) * (1 + x));
  const float centre = polynomial(kCentre, w - 2.5f), tail = polynomial(kTails, std::sqrt(w) - 3);
  return x * (w < 5 ? centre : tail);
}

void normal_noise(uint64_t key, uint32_t first, int count, float* __restrict to) {
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  for (int i = 0; i < count; ++i) {
    const uint32_t bits = scramble32(scramble32(low + first + i) ^ high);
    const float uniform = ((static_cast<int32_t>(bits) >> 7) | 1) * 0x1p-24f;  // in (-1, 1)
    to[i] = 1.41421356f * inverse_erf(uniform);
  }
}
