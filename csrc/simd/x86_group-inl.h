// Groups for both x86 widths. plain_group-inl.h says what each operation means.
//
// AVX-512 uses half vectors too, since much of the work is loads and stores of single members.
// Gather instructions are avoided. They are slower than these loads on AMD, and far slower on Intel
// CPUs that have the microcode against Downfall.

constexpr int kGroupSize = 8;

using Group = uint32_t __attribute__((vector_size(32)));
using SignedGroup = int32_t __attribute__((vector_size(32)));

struct GroupPair {
  Group first, second;
};

STOKER_INLINE __m256i load_into_all(const void* from) {
  int64_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return _mm256_set1_epi64x(bits);
}

// Members 0, 1, 4 and 5, so that one shuffle within lanes puts all eight in order.
template <class Unit>
STOKER_INLINE __m256 gather_four(const Unit* base, const uint32_t* at) {
  const __m256i front =
      _mm256_blend_epi32(load_into_all(base + at[0]), load_into_all(base + at[1]), 0x0C);
  const __m256i back =
      _mm256_blend_epi32(load_into_all(base + at[4]), load_into_all(base + at[5]), 0xC0);
  return __m256(_mm256_blend_epi32(front, back, 0xF0));
}

template <class Unit>
STOKER_INLINE GroupPair gather(const Unit* base, const uint32_t* at) {
  const __m256 a = gather_four(base, at), b = gather_four(base, at + 2);
  return {Group(_mm256_shuffle_ps(a, b, 0x88)), Group(_mm256_shuffle_ps(a, b, 0xDD))};
}

STOKER_INLINE Group swap_bytes(Group group) {
  constexpr Group kOrder = {0x00010203, 0x04050607, 0x08090A0B, 0x0C0D0E0F,
                            0x00010203, 0x04050607, 0x08090A0B, 0x0C0D0E0F};
  return Group(_mm256_shuffle_epi8(__m256i(group), __m256i(kOrder)));
}

STOKER_INLINE Group shift_out(Group group, Group count) {
  return Group(_mm256_srlv_epi32(__m256i(group), __m256i(count)));
}

STOKER_INLINE Group choose(SignedGroup signs, Group if_negative, Group otherwise) {
  return Group(_mm256_blendv_ps(__m256(otherwise), __m256(if_negative), __m256(signs)));
}

STOKER_INLINE uint32_t sign_bits(SignedGroup group) { return _mm256_movemask_ps(__m256(group)); }

STOKER_INLINE int bytes_before_ones(Group group) {
  const __m256i found = _mm256_cmpeq_epi8(__m256i(group), _mm256_set1_epi8(-1));
  return std::countr_zero(static_cast<uint32_t>(_mm256_movemask_epi8(found)));
}
