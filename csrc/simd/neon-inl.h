// The vector layer on 64-bit Arm. plain-inl.h says what each operation means.

constexpr int kLanes = 1;
constexpr int kVectorBytes = 16;

using Vec = int16x8_t;

STOKER_INLINE uint8x16_t as_bytes(Vec v) { return vreinterpretq_u8_s16(v); }
STOKER_INLINE uint32x4_t as_32(Vec v) { return vreinterpretq_u32_s16(v); }
STOKER_INLINE uint64x2_t as_64(Vec v) { return vreinterpretq_u64_s16(v); }
STOKER_INLINE Vec as_vec(uint8x16_t v) { return vreinterpretq_s16_u8(v); }
STOKER_INLINE Vec as_vec(uint16x8_t v) { return vreinterpretq_s16_u16(v); }
STOKER_INLINE Vec as_vec(uint32x4_t v) { return vreinterpretq_s16_u32(v); }
STOKER_INLINE Vec as_vec(uint64x2_t v) { return vreinterpretq_s16_u64(v); }

STOKER_INLINE Vec load(const void* from) {
  return as_vec(vld1q_u8(static_cast<const uint8_t*>(from)));
}
STOKER_INLINE void store(void* to, Vec v) { vst1q_u8(static_cast<uint8_t*>(to), as_bytes(v)); }
STOKER_INLINE Vec load_each_lane(const void* from) { return load(from); }

template <class T>
STOKER_INLINE Vec load_lanes(T* const* rows, ptrdiff_t offset) {
  return load(rows[0] + offset);
}
STOKER_INLINE void store_lanes(uint8_t* const* rows, ptrdiff_t offset, Vec v) {
  store(rows[0] + offset, v);
}
STOKER_INLINE void store_interleaved(uint8_t* to, Vec a, Vec b) {
  vst2q_u8(to, (uint8x16x2_t{{as_bytes(a), as_bytes(b)}}));
}

STOKER_INLINE Vec reverse_bytes(Vec v) {
  const uint8x16_t halves = vrev64q_u8(as_bytes(v));
  return as_vec(vextq_u8(halves, halves, 8));
}

STOKER_INLINE Vec shuffle(Vec bytes, Vec indices) {
  return as_vec(vqtbl1q_u8(as_bytes(bytes), as_bytes(indices)));
}

STOKER_INLINE Vec splat16(int16_t word) { return vdupq_n_s16(word); }
STOKER_INLINE Vec add16(Vec a, Vec b) { return vaddq_s16(a, b); }
STOKER_INLINE Vec subtract16(Vec a, Vec b) { return vsubq_s16(a, b); }
STOKER_INLINE Vec multiply16(Vec a, Vec b) { return vmulq_s16(a, b); }
STOKER_INLINE Vec scale16(Vec v, int16_t fraction) { return vqrdmulhq_n_s16(v, fraction); }
STOKER_INLINE Vec scale_down16(Vec v, int16_t fraction) {
  return vshrq_n_s16(vqdmulhq_n_s16(v, fraction), 1);
}
STOKER_INLINE float32x4_t multiply_add(float32x4_t a, float32x4_t b, float32x4_t c) {
  return vfmaq_f32(c, a, b);
}
STOKER_INLINE Vec bit_or(Vec a, Vec b) { return vorrq_s16(a, b); }
STOKER_INLINE Vec bit_xor(Vec a, Vec b) { return veorq_s16(a, b); }
STOKER_INLINE bool share_bits(Vec a, Vec b) { return vmaxvq_u32(as_32(vandq_s16(a, b))) != 0; }
STOKER_INLINE Vec add64(Vec a, Vec b) { return as_vec(vaddq_u64(as_64(a), as_64(b))); }
STOKER_INLINE Vec multiply_halves(Vec v) {
  return as_vec(vmull_u32(vmovn_u64(as_64(v)), vshrn_n_u64(as_64(v), 32)));
}
STOKER_INLINE Vec pack_bytes(Vec first, Vec second) {
  return as_vec(vqmovun_high_s16(vqmovun_s16(first), second));
}

STOKER_INLINE Vec pack_words(Vec first, Vec second) {
  return vqmovn_high_s32(vqmovn_s32(vreinterpretq_s32_s16(first)), vreinterpretq_s32_s16(second));
}

template <int kBits>
STOKER_INLINE Vec shift_right16(Vec v) {
  return vshrq_n_s16(v, kBits);
}

template <int kSize, int kHalf>
STOKER_INLINE Vec zip(Vec a, Vec b) {
  if (kSize == 1) return as_vec(vzipq_u8(as_bytes(a), as_bytes(b)).val[kHalf]);
  if (kSize == 2) return vzipq_s16(a, b).val[kHalf];
  if (kSize == 4) return as_vec(vzipq_u32(as_32(a), as_32(b)).val[kHalf]);
  return as_vec(kHalf ? vzip2q_u64(as_64(a), as_64(b)) : vzip1q_u64(as_64(a), as_64(b)));
}

template <int kHalf>
STOKER_INLINE Vec widen(Vec v) {
  return as_vec(kHalf ? vmovl_high_u8(as_bytes(v)) : vmovl_u8(vget_low_u8(as_bytes(v))));
}

// Arm multiplies a vector by a scalar and accumulates in one instruction, so pairs stay apart.
struct WordPairs {
  Vec first, second;
};

struct BytePairs {
  Vec first, second;
};

struct Sums {
  int32x4_t front, back;
};

STOKER_INLINE WordPairs pair_words(Vec a, Vec b) { return {a, b}; }
STOKER_INLINE WordPairs pair_words(BytePairs p) { return {p.first, p.second}; }

template <int kHalf>
STOKER_INLINE BytePairs pair_bytes(Vec a, Vec b) {
  return {widen<kHalf>(a), widen<kHalf>(b)};
}

STOKER_INLINE Vec dot(BytePairs p, ByteWeights w) {
  return vmlaq_n_s16(vmulq_n_s16(p.first, w.first), p.second, w.second);
}

STOKER_INLINE Sums add_product(Sums sums, Vec v, int16_t weight) {
  return {vmlal_n_s16(sums.front, vget_low_s16(v), weight), vmlal_high_n_s16(sums.back, v, weight)};
}

STOKER_INLINE Sums dot(WordPairs p, WordWeights w) {
  const Sums first{vmull_n_s16(vget_low_s16(p.first), w.first), vmull_high_n_s16(p.first, w.first)};
  return add_product(first, p.second, w.second);
}

STOKER_INLINE Sums add_dot(Sums sums, WordPairs p, WordWeights w) {
  return add_product(add_product(sums, p.first, w.first), p.second, w.second);
}

STOKER_INLINE Sums splat_sums(int32_t value) { return {vdupq_n_s32(value), vdupq_n_s32(value)}; }
STOKER_INLINE Sums add_sums(Sums a, Sums b) {
  return {vaddq_s32(a.front, b.front), vaddq_s32(a.back, b.back)};
}
STOKER_INLINE Sums subtract_sums(Sums a, Sums b) {
  return {vsubq_s32(a.front, b.front), vsubq_s32(a.back, b.back)};
}

template <int kBits>
STOKER_INLINE Vec narrow(Sums sums) {
  if constexpr (kBits < 16) {
    return vqshrn_high_n_s32(vqshrn_n_s32(sums.front, kBits), sums.back, kBits);
  } else {
    return vuzp2q_s16(vreinterpretq_s16_s32(sums.front), vreinterpretq_s16_s32(sums.back)) >>
           (kBits - 16);
  }
}

template <int kBits, int kHalf>
STOKER_INLINE Vec zip_narrowed(Sums a, Sums b) {
  return zip<2, kHalf>(narrow<kBits>(a), narrow<kBits>(b));
}

class ByteTable {
 public:
  STOKER_INLINE explicit ByteTable(const uint8_t* bytes) {
    for (int i = 0; i < 4; ++i) quarters_[i] = vld1q_u8_x4(bytes + 64 * i);
  }

  STOKER_INLINE Vec look_up(Vec levels) const {
    uint8x16_t result = vqtbl4q_u8(quarters_[0], as_bytes(levels));
    for (int i = 1; i < 4; ++i)
      result = vqtbx4q_u8(result, quarters_[i], vsubq_u8(as_bytes(levels), vdupq_n_u8(64 * i)));
    return as_vec(result);
  }

 private:
  uint8x16x4_t quarters_[4];
};

STOKER_INLINE void finish_sums(Vec&, Sums&) {}
