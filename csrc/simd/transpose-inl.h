// Zips vector i with vector i + kCount / 2. Seen as a change of address, this moves the top bit of
// the vector's number into the bottom of the element's, and the other way round.
template <int kSize, int kCount>
STOKER_INLINE void zip_halves(Vec (&v)[kCount]) {
  Vec zipped[kCount];
  STOKER_UNROLL
  for (int i = 0; i < kCount / 2; ++i) {
    zipped[2 * i] = zip<kSize, 0>(v[i], v[i + kCount / 2]);
    zipped[2 * i + 1] = zip<kSize, 1>(v[i], v[i + kCount / 2]);
  }
  STOKER_UNROLL
  for (int i = 0; i < kCount; ++i) v[i] = zipped[i];
}

// Transposes the square that each lane of the vectors makes: 16 x 16 bytes, or fewer and larger.
template <int kCount>
STOKER_INLINE void transpose(Vec (&v)[kCount]) {
  STOKER_UNROLL
  for (int done = 1; done < kCount; done *= 2) zip_halves<16 / kCount>(v);
}
