// The vector layer in plain C++. This file also defines what each operation means.
//
// A vector is kLanes lanes of 16 bytes. Zips and packs stay within a lane, as on x86, so a kernel
// written for one lane works for any number. Words are signed 16-bit integers.

constexpr int kLanes = 1;
constexpr int kVectorBytes = 16;

struct Vec {
  uint8_t bytes[16];
};

template <class T>
using Elements = std::array<T, 16 / sizeof(T)>;

// A vector whose i-th element of type T is element(i).
template <class T, class Function>
STOKER_INLINE Vec generate(Function element) {
  Elements<T> result;
  for (size_t i = 0; i < result.size(); ++i) result[i] = static_cast<T>(element(i));
  return std::bit_cast<Vec>(result);
}

template <class T, class Function>
STOKER_INLINE Vec combine(Vec a, Vec b, Function function) {
  const auto x = std::bit_cast<Elements<T>>(a), y = std::bit_cast<Elements<T>>(b);
  return generate<T>([&](size_t i) { return function(x[i], y[i]); });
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

// Stores the bytes a0 b0 a1 b1 ... of both whole vectors.
STOKER_INLINE void store_interleaved(uint8_t* to, Vec a, Vec b) {
  for (int i = 0; i < 16; ++i) {
    to[2 * i] = a.bytes[i];
    to[2 * i + 1] = b.bytes[i];
  }
}

// Reverses the whole vector, across lanes.
STOKER_INLINE Vec reverse_bytes(Vec v) {
  return generate<uint8_t>([&](size_t i) { return v.bytes[15 - i]; });
}

STOKER_INLINE Vec splat16(int16_t word) {
  return generate<int16_t>([&](size_t) { return word; });
}

// Arithmetic on words wraps around.
STOKER_INLINE Vec add16(Vec a, Vec b) { return combine<int16_t>(a, b, std::plus<int>()); }
STOKER_INLINE Vec subtract16(Vec a, Vec b) { return combine<int16_t>(a, b, std::minus<int>()); }
STOKER_INLINE Vec multiply16(Vec a, Vec b) {
  return combine<int16_t>(a, b, std::multiplies<int>());
}

// v * fraction / 2^15, with halves rounded up.
STOKER_INLINE Vec scale16(Vec v, int16_t fraction) {
  return combine<int16_t>(v, splat16(fraction), [](int x, int y) { return (x * y + 16384) >> 15; });
}

// v * fraction / 2^16, rounded down.
STOKER_INLINE Vec scale_down16(Vec v, int16_t fraction) {
  return combine<int16_t>(v, splat16(fraction), [](int x, int y) { return (x * y) >> 16; });
}

template <int kBits>
STOKER_INLINE Vec shift_right16(Vec v) {
  return combine<int16_t>(v, v, [](int x, int) { return x >> kBits; });
}

STOKER_INLINE Vec bit_or(Vec a, Vec b) { return combine<uint64_t>(a, b, std::bit_or<>()); }
STOKER_INLINE Vec bit_xor(Vec a, Vec b) { return combine<uint64_t>(a, b, std::bit_xor<>()); }
STOKER_INLINE bool share_bits(Vec a, Vec b) {
  const auto both = std::bit_cast<Elements<uint64_t>>(combine<uint64_t>(a, b, std::bit_and<>()));
  return (both[0] | both[1]) != 0;
}

STOKER_INLINE Vec add64(Vec a, Vec b) { return combine<uint64_t>(a, b, std::plus<>()); }

// Each 64-bit element becomes the product of its two unsigned halves.
STOKER_INLINE Vec multiply_halves(Vec v) {
  return combine<uint64_t>(v, v, [](uint64_t x, uint64_t) { return (x & 0xFFFFFFFF) * (x >> 32); });
}

// a0 b0 a1 b1 ... in elements of kSize bytes, from the first or the second half of each lane.
template <int kSize, int kHalf>
STOKER_INLINE Vec zip(Vec a, Vec b) {
  Vec result;
  for (int at = 0; at < 8; at += kSize) {
    std::memcpy(result.bytes + 2 * at, a.bytes + 8 * kHalf + at, kSize);
    std::memcpy(result.bytes + 2 * at + kSize, b.bytes + 8 * kHalf + at, kSize);
  }
  return result;
}

// The unsigned bytes in the first or the second half of each lane, as words.
template <int kHalf>
STOKER_INLINE Vec widen(Vec v) {
  return generate<int16_t>([&](size_t i) { return v.bytes[8 * kHalf + i]; });
}

// Undoes `widen`, clipping to [0, 255].
STOKER_INLINE Vec pack_bytes(Vec first, Vec second) {
  const auto words = std::bit_cast<std::array<int16_t, 16>>(std::array{first, second});
  return generate<uint8_t>([&](size_t i) { return std::clamp<int16_t>(words[i], 0, 255); });
}

// Two vectors of words, arranged in the way that this CPU takes dot products best.
struct WordPairs {
  Elements<int16_t> first, second;
};

// One 32-bit sum for each word of a vector.
struct Sums {
  uint32_t values[8];
};

STOKER_INLINE WordPairs pair_words(Vec a, Vec b) {
  return {std::bit_cast<Elements<int16_t>>(a), std::bit_cast<Elements<int16_t>>(b)};
}

STOKER_INLINE Sums splat_sums(int32_t value) {
  Sums sums;
  std::fill_n(sums.values, 8, value);
  return sums;
}

STOKER_INLINE Sums add_dot(Sums sums, WordPairs p, WordWeights w) {
  for (int i = 0; i < 8; ++i) sums.values[i] += p.first[i] * w.first + p.second[i] * w.second;
  return sums;
}
STOKER_INLINE Sums dot(WordPairs p, WordWeights w) { return add_dot(splat_sums(0), p, w); }

STOKER_INLINE Sums add_sums(Sums a, Sums b) {
  for (int i = 0; i < 8; ++i) a.values[i] += b.values[i];
  return a;
}
STOKER_INLINE Sums subtract_sums(Sums a, Sums b) {
  for (int i = 0; i < 8; ++i) a.values[i] -= b.values[i];
  return a;
}

// Shifts right, rounding down, and clips to words.
template <int kBits>
STOKER_INLINE Vec narrow(Sums sums) {
  return generate<int16_t>([&](size_t i) {
    return std::clamp(static_cast<int32_t>(sums.values[i]) >> kBits, -32768, 32767);
  });
}

// As WordPairs, for the unsigned bytes in one half of each lane.
struct BytePairs {
  Vec first, second;
};

template <int kHalf>
STOKER_INLINE BytePairs pair_bytes(Vec a, Vec b) {
  return {widen<kHalf>(a), widen<kHalf>(b)};
}
STOKER_INLINE WordPairs pair_words(BytePairs p) { return pair_words(p.first, p.second); }

// The result must fit a word.
STOKER_INLINE Vec dot(BytePairs p, ByteWeights w) {
  return add16(multiply16(p.first, splat16(w.first)), multiply16(p.second, splat16(w.second)));
}
