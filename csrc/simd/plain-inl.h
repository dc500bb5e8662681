// The vector layer for any CPU, with no intrinsics. This file also defines what each operation
// means.
//
// A vector is kLanes lanes of 16 bytes. Zips and packs stay within a lane, as on x86, so a kernel
// written for one lane works for any number. Words are signed 16-bit integers.

constexpr int kLanes = 1;
constexpr int kVectorBytes = 16;

// The compiler's own vector types: it maps them to whatever the CPU has, or to loops.
using Vec = int16_t __attribute__((vector_size(16)));
using Vec8 = uint8_t __attribute__((vector_size(16)));
using Vec16 = uint16_t __attribute__((vector_size(16)));
using Vec32 = uint32_t __attribute__((vector_size(16)));
using SignedVec32 = int32_t __attribute__((vector_size(16)));
using Vec64 = uint64_t __attribute__((vector_size(16)));

template <class V>
STOKER_INLINE V clamp(V v, int16_t low, int16_t high) {
  v = v < low ? V{} + low : v;
  return v > high ? V{} + high : v;
}

// a0 b0 a1 b1 ... from element kFirst on.
template <int kFirst, class V, int... kIndex>
STOKER_INLINE Vec interleave(V a, V b, std::integer_sequence<int, kIndex...>) {
  return Vec(V{(kIndex % 2 ? b : a)[kFirst + kIndex / 2]...});
}

// The low halves of the elements of a, then of b.
template <class V, int... kIndex>
STOKER_INLINE Vec low_halves(V a, V b, std::integer_sequence<int, kIndex...>) {
  return Vec(V{a[2 * kIndex]..., b[2 * kIndex]...});
}

STOKER_INLINE Vec load(const void* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
STOKER_INLINE void store(void* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// The same 16 bytes in every lane.
STOKER_INLINE Vec load_each_lane(const void* from) { return load(from); }

// Lane i is at the address rows[i] + offset.
template <class T>
STOKER_INLINE Vec load_lanes(T* const* rows, ptrdiff_t offset) {
  return load(rows[0] + offset);
}
STOKER_INLINE void store_lanes(uint8_t* const* rows, ptrdiff_t offset, Vec v) {
  store(rows[0] + offset, v);
}

// a0 b0 a1 b1 ... in elements of kSize bytes, from the first or the second half of each lane.
template <int kSize, int kHalf>
STOKER_INLINE Vec zip(Vec a, Vec b) {
  using V = std::tuple_element_t<std::countr_zero(unsigned{kSize}),
                                 std::tuple<Vec8, Vec16, Vec32, Vec64>>;
  return interleave<kHalf * 8 / kSize>(V(a), V(b), std::make_integer_sequence<int, 16 / kSize>());
}

// Stores the bytes a0 b0 a1 b1 ... of both whole vectors.
STOKER_INLINE void store_interleaved(uint8_t* to, Vec a, Vec b) {
  store(to, zip<1, 0>(a, b));
  store(to + kVectorBytes, zip<1, 1>(a, b));
}

// Reverses the whole vector, across lanes.
STOKER_INLINE Vec reverse_bytes(Vec v) {
  return Vec(Vec64{__builtin_bswap64(Vec64(v)[1]), __builtin_bswap64(Vec64(v)[0])});
}

// Picks bytes from the same lane. An index is under 16, or 128 for a zero.
STOKER_INLINE Vec shuffle(Vec bytes, Vec indices) {
  Vec8 picked;
  for (int i = 0; i < 16; ++i) picked[i] = Vec8(bytes)[Vec8(indices)[i] % 16];
  return Vec(picked) & Vec(Vec8(indices) < 16);
}

STOKER_INLINE Vec splat16(int16_t word) { return Vec{} + word; }

// Arithmetic on words wraps around.
STOKER_INLINE Vec add16(Vec a, Vec b) { return Vec(Vec16(a) + Vec16(b)); }
STOKER_INLINE Vec subtract16(Vec a, Vec b) { return Vec(Vec16(a) - Vec16(b)); }
STOKER_INLINE Vec multiply16(Vec a, Vec b) { return Vec(Vec16(a) * Vec16(b)); }

template <int kBits>
STOKER_INLINE Vec shift_right16(Vec v) {
  return v >> kBits;
}

// v * fraction / 2^16, rounded down.
STOKER_INLINE Vec scale_down16(Vec v, int16_t fraction) {
  int16_t words[8];
  store(words, v);
  for (int16_t& word : words) word = static_cast<int16_t>(word * fraction >> 16);
  return load(words);
}

// v * fraction / 2^15, with halves rounded up.
STOKER_INLINE Vec scale16(Vec v, int16_t fraction) {
  const Vec16 low = Vec16(multiply16(v, splat16(fraction)));
  return Vec(Vec16(scale_down16(v, fraction)) * 2 + (((low >> 14) + 1) >> 1));
}

// a * b + c in floats. The other layers fuse it, so a result must not depend on its last bit.
template <class V>
STOKER_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

STOKER_INLINE Vec bit_or(Vec a, Vec b) { return a | b; }
STOKER_INLINE Vec bit_xor(Vec a, Vec b) { return a ^ b; }
STOKER_INLINE bool share_bits(Vec a, Vec b) { return (Vec64(a & b)[0] | Vec64(a & b)[1]) != 0; }
STOKER_INLINE Vec add64(Vec a, Vec b) { return Vec(Vec64(a) + Vec64(b)); }

// Each 64-bit element becomes the product of its two unsigned halves.
STOKER_INLINE Vec multiply_halves(Vec v) { return Vec((Vec64(v) & 0xFFFFFFFF) * (Vec64(v) >> 32)); }

// The unsigned bytes in the first or the second half of each lane, as words.
template <int kHalf>
STOKER_INLINE Vec widen(Vec v) {
  return zip<1, kHalf>(v, Vec{});
}

// Undoes `widen`, clipping to [0, 255].
STOKER_INLINE Vec pack_bytes(Vec first, Vec second) {
  return low_halves(Vec8(clamp(first, 0, 255)), Vec8(clamp(second, 0, 255)),
                    std::make_integer_sequence<int, 8>());
}

// The same from signed 32-bit elements to words.
STOKER_INLINE Vec pack_words(Vec first, Vec second) {
  return low_halves(Vec(clamp(SignedVec32(first), INT16_MIN, INT16_MAX)),
                    Vec(clamp(SignedVec32(second), INT16_MIN, INT16_MAX)),
                    std::make_integer_sequence<int, 4>());
}

// Two vectors of words, arranged in the way that this CPU takes dot products best.
struct WordPairs {
  Vec first, second;
};

// One 32-bit sum for each word of a vector.
struct Sums {
  Vec32 front, back;
};

STOKER_INLINE WordPairs pair_words(Vec a, Vec b) { return {a, b}; }
STOKER_INLINE Sums splat_sums(uint32_t value) { return {Vec32{} + value, Vec32{} + value}; }
STOKER_INLINE Sums add_sums(Sums a, Sums b) { return {a.front + b.front, a.back + b.back}; }
STOKER_INLINE Sums subtract_sums(Sums a, Sums b) { return {a.front - b.front, a.back - b.back}; }

STOKER_INLINE Sums products(Vec v, int16_t weight) {
  const Vec low = multiply16(v, splat16(weight)), high = scale_down16(v, weight);
  return {Vec32(zip<2, 0>(low, high)), Vec32(zip<2, 1>(low, high))};
}

STOKER_INLINE Sums dot(WordPairs p, WordWeights w) {
  return add_sums(products(p.first, w.first), products(p.second, w.second));
}
STOKER_INLINE Sums add_dot(Sums sums, WordPairs p, WordWeights w) {
  return add_sums(sums, dot(p, w));
}

// Changes nothing. Where registers are few, it stops the compiler from putting off the additions
// into these sums, which would keep many products alive at once.
STOKER_INLINE void finish_sums(Vec&, Sums&) {}

// Shifts right, rounding down, and clips to words.
template <int kBits>
STOKER_INLINE Vec narrow(Sums sums) {
  SignedVec32 front = SignedVec32(sums.front) >> kBits, back = SignedVec32(sums.back) >> kBits;
  if (kBits < 16) {
    front = clamp(front, INT16_MIN, INT16_MAX);
    back = clamp(back, INT16_MIN, INT16_MAX);
  }
  return low_halves(Vec(front), Vec(back), std::make_integer_sequence<int, 4>());
}

// This is for 18 bits or more.
template <int kBits, int kHalf>
STOKER_INLINE Vec zip_narrowed(Sums a, Sums b) {
  return zip<2, kHalf>(narrow<kBits>(a), narrow<kBits>(b));
}

// As WordPairs, for the unsigned bytes in one half of each lane.
struct BytePairs {
  Vec first, second;
};

template <int kHalf>
STOKER_INLINE BytePairs pair_bytes(Vec a, Vec b) {
  return {widen<kHalf>(a), widen<kHalf>(b)};
}
STOKER_INLINE WordPairs pair_words(BytePairs p) { return {p.first, p.second}; }

// The result must fit a word.
STOKER_INLINE Vec dot(BytePairs p, ByteWeights w) {
  return add16(multiply16(p.first, splat16(w.first)), multiply16(p.second, splat16(w.second)));
}

// Maps each byte of a vector through a table of 256, which must outlive it.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* bytes) : bytes_(bytes) {}

  STOKER_INLINE Vec look_up(Vec levels) const {
    uint8_t bytes[kVectorBytes];
    store(bytes, levels);
    for (uint8_t& byte : bytes) byte = bytes_[byte];
    return load(bytes);
  }

 private:
  const uint8_t* bytes_;
};
