// The vector layer on AVX-512 with VNNI. plain-inl.h says what each operation means.

constexpr int kLanes = 4;
constexpr int kVectorBytes = 64;

using Vec = __m512i;

STOKER_INLINE Vec load(const void* from) {
  return _mm512_loadu_si512(static_cast<const Vec*>(from));
}
STOKER_INLINE void store(void* to, Vec v) { _mm512_storeu_si512(static_cast<Vec*>(to), v); }

STOKER_INLINE __m128i load_lane(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
STOKER_INLINE void store_lane(void* to, __m128i lane) {
  _mm_storeu_si128(static_cast<__m128i*>(to), lane);
}
STOKER_INLINE Vec load_each_lane(const void* from) {
  return _mm512_broadcast_i32x4(load_lane(from));
}

template <class T>
STOKER_INLINE Vec load_lanes(T* const* rows, ptrdiff_t offset) {
  Vec v = _mm512_castsi128_si512(load_lane(rows[0] + offset));
  v = _mm512_inserti32x4(v, load_lane(rows[1] + offset), 1);
  v = _mm512_inserti32x4(v, load_lane(rows[2] + offset), 2);
  return _mm512_inserti32x4(v, load_lane(rows[3] + offset), 3);
}

STOKER_INLINE void store_lanes(uint8_t* const* rows, ptrdiff_t offset, Vec v) {
  store_lane(rows[0] + offset, _mm512_castsi512_si128(v));
  store_lane(rows[1] + offset, _mm512_extracti32x4_epi32(v, 1));
  store_lane(rows[2] + offset, _mm512_extracti32x4_epi32(v, 2));
  store_lane(rows[3] + offset, _mm512_extracti32x4_epi32(v, 3));
}

STOKER_INLINE Vec splat16(int16_t word) { return _mm512_set1_epi16(word); }
STOKER_INLINE Vec splat32(int32_t value) { return _mm512_set1_epi32(value); }
STOKER_INLINE Vec add16(Vec a, Vec b) { return _mm512_add_epi16(a, b); }
STOKER_INLINE Vec add32(Vec a, Vec b) { return _mm512_add_epi32(a, b); }
STOKER_INLINE Vec add64(Vec a, Vec b) { return _mm512_add_epi64(a, b); }
STOKER_INLINE Vec subtract16(Vec a, Vec b) { return _mm512_sub_epi16(a, b); }
STOKER_INLINE Vec subtract32(Vec a, Vec b) { return _mm512_sub_epi32(a, b); }
STOKER_INLINE Vec multiply16(Vec a, Vec b) { return _mm512_mullo_epi16(a, b); }
STOKER_INLINE Vec scale16(Vec v, int16_t fraction) {
  return _mm512_mulhrs_epi16(v, splat16(fraction));
}
STOKER_INLINE Vec scale_down16(Vec v, int16_t fraction) {
  return _mm512_mulhi_epi16(v, splat16(fraction));
}
STOKER_INLINE Vec multiply_halves(Vec v) { return _mm512_mul_epu32(v, _mm512_srli_epi64(v, 32)); }
STOKER_INLINE __m512 multiply_add(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
STOKER_INLINE Vec bit_or(Vec a, Vec b) { return _mm512_or_si512(a, b); }
STOKER_INLINE Vec bit_xor(Vec a, Vec b) { return _mm512_xor_si512(a, b); }
STOKER_INLINE bool share_bits(Vec a, Vec b) { return _mm512_test_epi64_mask(a, b) != 0; }
STOKER_INLINE Vec shuffle(Vec bytes, Vec indices) { return _mm512_shuffle_epi8(bytes, indices); }
STOKER_INLINE Vec subtract_saturating8(Vec a, Vec b) { return _mm512_subs_epi8(a, b); }
STOKER_INLINE Vec pack_bytes(Vec first, Vec second) { return _mm512_packus_epi16(first, second); }
STOKER_INLINE Vec pack_words(Vec first, Vec second) { return _mm512_packs_epi32(first, second); }
STOKER_INLINE Vec dot_bytes(Vec pairs, Vec weights) { return _mm512_maddubs_epi16(pairs, weights); }
STOKER_INLINE Vec dot_words(Vec pairs, Vec weights) { return _mm512_madd_epi16(pairs, weights); }
STOKER_INLINE Vec add_dot_words(Vec sums, Vec pairs, Vec weights) {
  return _mm512_dpwssd_epi32(sums, pairs, weights);
}

template <int kBits>
STOKER_INLINE Vec shift_right16(Vec v) {
  return _mm512_srai_epi16(v, kBits);
}
template <int kBits>
STOKER_INLINE Vec shift_right32(Vec v) {
  return _mm512_srai_epi32(v, kBits);
}

STOKER_INLINE Vec high_words(Vec a, Vec b) {
  return _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srli_epi32(a, 16), b);
}

template <int kSize, int kHalf>
STOKER_INLINE Vec zip(Vec a, Vec b) {
  if (kSize == 1) return kHalf ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b);
  if (kSize == 2) return kHalf ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b);
  if (kSize == 4) return kHalf ? _mm512_unpackhi_epi32(a, b) : _mm512_unpacklo_epi32(a, b);
  return kHalf ? _mm512_unpackhi_epi64(a, b) : _mm512_unpacklo_epi64(a, b);
}

STOKER_INLINE void store_interleaved(uint8_t* to, Vec a, Vec b) {
  const Vec first = zip<1, 0>(a, b), second = zip<1, 1>(a, b);
  const Vec front = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
  const Vec back = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
  store(to, _mm512_permutex2var_epi64(first, front, second));
  store(to + kVectorBytes, _mm512_permutex2var_epi64(first, back, second));
}

STOKER_INLINE Vec reverse_bytes(Vec v) {
  static constexpr uint8_t kBackwards[] = {15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  const Vec lanes = _mm512_shuffle_epi8(v, load_each_lane(kBackwards));
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(6, 7, 4, 5, 2, 3, 0, 1), lanes);
}

#include "simd/x86_dot-inl.h"
#include "simd/x86_table-inl.h"

STOKER_INLINE void finish_sums(Vec&, Sums&) {}
