// The vector layer on AVX2. plain-inl.h says what each operation means.

constexpr int kLanes = 2;
constexpr int kVectorBytes = 32;

using Vec = __m256i;

STOKER_INLINE Vec load(const void* from) {
  return _mm256_loadu_si256(static_cast<const Vec*>(from));
}
STOKER_INLINE void store(void* to, Vec v) { _mm256_storeu_si256(static_cast<Vec*>(to), v); }

STOKER_INLINE __m128i load_lane(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
STOKER_INLINE void store_lane(void* to, __m128i lane) {
  _mm_storeu_si128(static_cast<__m128i*>(to), lane);
}
STOKER_INLINE Vec load_each_lane(const void* from) {
  return _mm256_broadcastsi128_si256(load_lane(from));
}

template <class T>
STOKER_INLINE Vec load_lanes(T* const* rows, ptrdiff_t offset) {
  const Vec first = _mm256_castsi128_si256(load_lane(rows[0] + offset));
  return _mm256_inserti128_si256(first, load_lane(rows[1] + offset), 1);
}

STOKER_INLINE void store_lanes(uint8_t* const* rows, ptrdiff_t offset, Vec v) {
  store_lane(rows[0] + offset, _mm256_castsi256_si128(v));
  store_lane(rows[1] + offset, _mm256_extracti128_si256(v, 1));
}

STOKER_INLINE Vec splat16(int16_t word) { return _mm256_set1_epi16(word); }
STOKER_INLINE Vec splat32(int32_t value) { return _mm256_set1_epi32(value); }
STOKER_INLINE Vec add16(Vec a, Vec b) { return _mm256_add_epi16(a, b); }
STOKER_INLINE Vec add32(Vec a, Vec b) { return _mm256_add_epi32(a, b); }
STOKER_INLINE Vec add64(Vec a, Vec b) { return _mm256_add_epi64(a, b); }
STOKER_INLINE Vec subtract16(Vec a, Vec b) { return _mm256_sub_epi16(a, b); }
STOKER_INLINE Vec subtract32(Vec a, Vec b) { return _mm256_sub_epi32(a, b); }
STOKER_INLINE Vec multiply16(Vec a, Vec b) { return _mm256_mullo_epi16(a, b); }
STOKER_INLINE Vec scale16(Vec v, int16_t fraction) {
  return _mm256_mulhrs_epi16(v, splat16(fraction));
}
STOKER_INLINE Vec scale_down16(Vec v, int16_t fraction) {
  return _mm256_mulhi_epi16(v, splat16(fraction));
}
STOKER_INLINE Vec multiply_halves(Vec v) { return _mm256_mul_epu32(v, _mm256_srli_epi64(v, 32)); }
STOKER_INLINE __m256 multiply_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
STOKER_INLINE Vec bit_or(Vec a, Vec b) { return _mm256_or_si256(a, b); }
STOKER_INLINE Vec bit_xor(Vec a, Vec b) { return _mm256_xor_si256(a, b); }
STOKER_INLINE bool share_bits(Vec a, Vec b) { return !_mm256_testz_si256(a, b); }
STOKER_INLINE Vec shuffle(Vec bytes, Vec indices) { return _mm256_shuffle_epi8(bytes, indices); }
STOKER_INLINE Vec subtract_saturating8(Vec a, Vec b) { return _mm256_subs_epi8(a, b); }
STOKER_INLINE Vec pack_bytes(Vec first, Vec second) { return _mm256_packus_epi16(first, second); }
STOKER_INLINE Vec pack_words(Vec first, Vec second) { return _mm256_packs_epi32(first, second); }
STOKER_INLINE Vec dot_bytes(Vec pairs, Vec weights) { return _mm256_maddubs_epi16(pairs, weights); }
STOKER_INLINE Vec dot_words(Vec pairs, Vec weights) { return _mm256_madd_epi16(pairs, weights); }
STOKER_INLINE Vec add_dot_words(Vec sums, Vec pairs, Vec weights) {
  return add32(sums, dot_words(pairs, weights));
}

template <int kBits>
STOKER_INLINE Vec shift_right16(Vec v) {
  return _mm256_srai_epi16(v, kBits);
}
template <int kBits>
STOKER_INLINE Vec shift_right32(Vec v) {
  return _mm256_srai_epi32(v, kBits);
}

STOKER_INLINE Vec high_words(Vec a, Vec b) {
  return _mm256_blend_epi16(_mm256_srli_epi32(a, 16), b, 0xAA);
}

template <int kSize, int kHalf>
STOKER_INLINE Vec zip(Vec a, Vec b) {
  if (kSize == 1) return kHalf ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
  if (kSize == 2) return kHalf ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
  if (kSize == 4) return kHalf ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
  return kHalf ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
}

STOKER_INLINE void store_interleaved(uint8_t* to, Vec a, Vec b) {
  const Vec first = zip<1, 0>(a, b), second = zip<1, 1>(a, b);
  store(to, _mm256_permute2x128_si256(first, second, 0x20));
  store(to + kVectorBytes, _mm256_permute2x128_si256(first, second, 0x31));
}

STOKER_INLINE Vec reverse_bytes(Vec v) {
  static constexpr uint8_t kBackwards[] = {15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  const Vec lanes = _mm256_shuffle_epi8(v, load_each_lane(kBackwards));
  return _mm256_permute2x128_si256(lanes, lanes, 0x01);
}

#include "simd/x86_dot-inl.h"
#include "simd/x86_table-inl.h"

STOKER_INLINE void finish_sums(Vec& words, Sums& sums) {
  asm("" : "+x"(words), "+x"(sums.front), "+x"(sums.back));
}
