// Dot products for both x86 widths. Their instructions multiply neighbouring elements, so a pair of
// vectors is held zipped.

template <int kHalf>
STOKER_INLINE Vec widen(Vec v) {
  return zip<1, kHalf>(v, splat16(0));
}

struct WordPairs {
  Vec front, back;
};

struct Sums {
  Vec front, back;
};

struct BytePairs {
  Vec zipped;
};

STOKER_INLINE WordPairs pair_words(Vec a, Vec b) { return {zip<2, 0>(a, b), zip<2, 1>(a, b)}; }
STOKER_INLINE WordPairs pair_words(BytePairs p) { return {widen<0>(p.zipped), widen<1>(p.zipped)}; }

template <int kHalf>
STOKER_INLINE BytePairs pair_bytes(Vec a, Vec b) {
  return {zip<1, kHalf>(a, b)};
}

// Copying the bytes makes this one broadcast from memory. gcc builds a bit_cast field by field.
template <class Weights>
STOKER_INLINE Vec splat_weights(const Weights& weights) {
  int32_t bits;
  std::memcpy(&bits, &weights, sizeof bits);
  return splat32(bits);
}

STOKER_INLINE Vec dot(BytePairs p, const ByteWeights& w) {
  return dot_bytes(p.zipped, splat_weights(w));
}

STOKER_INLINE Sums dot(WordPairs p, const WordWeights& w) {
  const Vec weights = splat_weights(w);
  return {dot_words(p.front, weights), dot_words(p.back, weights)};
}

STOKER_INLINE Sums add_dot(Sums sums, WordPairs p, const WordWeights& w) {
  const Vec weights = splat_weights(w);
  return {add_dot_words(sums.front, p.front, weights), add_dot_words(sums.back, p.back, weights)};
}

STOKER_INLINE Sums splat_sums(int32_t value) { return {splat32(value), splat32(value)}; }
STOKER_INLINE Sums add_sums(Sums a, Sums b) {
  return {add32(a.front, b.front), add32(a.back, b.back)};
}
STOKER_INLINE Sums subtract_sums(Sums a, Sums b) {
  return {subtract32(a.front, b.front), subtract32(a.back, b.back)};
}

template <int kBits>
STOKER_INLINE Vec narrow(Sums sums) {
  return pack_words(shift_right32<kBits>(sums.front), shift_right32<kBits>(sums.back));
}

// Shifts and shuffles share their execution ports, which a blend and a product leave free.
template <int kBits, int kHalf>
STOKER_INLINE Vec zip_narrowed(Sums a, Sums b) {
  const Vec words = kHalf ? high_words(a.back, b.back) : high_words(a.front, b.front);
  return scale_down16(words, 1 << (32 - kBits));
}
