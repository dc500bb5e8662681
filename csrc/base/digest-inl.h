// A content hash at memory speed, with the same result on every instruction set.
//
// Each of eight 64-bit columns keeps two sums. The plain sum changes whenever one word does. The
// other is of NH products (as in UMAC) under a key that moves on with every stripe, so it also
// changes when words trade places.

constexpr int kStripeBytes = 64;
constexpr int kStripeWords = kStripeBytes / 8;
constexpr int kStripeVectors = kStripeBytes / kVectorBytes;

constexpr std::array<uint64_t, 2 * kStripeWords> kDigestKeys = [] {
  std::array<uint64_t, 2 * kStripeWords> keys{};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = make_key({i}) | 1;
  return keys;
}();

struct DigestColumns {
  Vec key, key_step, sum, products;
};

STOKER_INLINE void absorb(DigestColumns* columns, const uint8_t* stripe) {
  STOKER_UNROLL
  for (int i = 0; i < kStripeVectors; ++i) {
    DigestColumns& c = columns[i];
    const Vec words = load(stripe + i * kVectorBytes);
    c.key = add64(c.key, c.key_step);
    c.sum = add64(c.sum, words);
    c.products = add64(c.products, multiply_halves(bit_xor(words, c.key)));
  }
}

Digest digest(Bytes bytes) {
  constexpr int kWords = kVectorBytes / 8;
  DigestColumns columns[kStripeVectors];
  for (int i = 0; i < kStripeVectors; ++i) {
    const uint64_t* keys = &kDigestKeys[i * kWords];
    columns[i] = {load(keys), load(keys + kStripeWords), splat16(0), splat16(0)};
  }
  const size_t whole = bytes.size() / kStripeBytes * kStripeBytes;
  for (size_t at = 0; at < whole; at += kStripeBytes) absorb(columns, &bytes[at]);
  uint8_t last[kStripeBytes] = {};
  std::copy(bytes.begin() + whole, bytes.end(), last);
  absorb(columns, last);

  uint64_t sums[2 * kStripeWords];
  for (int i = 0; i < kStripeVectors; ++i) {
    store(sums + i * kWords, columns[i].sum);
    store(sums + kStripeWords + i * kWords, columns[i].products);
  }
  Digest result{scramble(bytes.size()), kGoldenRatio};
  for (uint64_t sum : sums) {
    result.low = scramble(result.low ^ sum);
    result.high = scramble(result.high + result.low);
  }
  return result;
}
