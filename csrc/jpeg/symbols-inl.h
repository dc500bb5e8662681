// Reading bits and symbols: shared by the walk and the decoders.

// Returns at least 57 bits of the stream from `bit` on, at the top of the result.
STOKER_INLINE uint64_t read_bits(const uint8_t* stream, size_t bit) {
  uint64_t bits;
  std::memcpy(&bits, stream + bit / 8, sizeof bits);
  return __builtin_bswap64(bits) << (bit % 8);
}

STOKER_INLINE int bits_used(const Entry& entry) { return -entry.shift & 63; }

STOKER_INLINE uint16_t last_value(const Entry& entry, uint64_t bits) {
  return static_cast<uint16_t>((bits >> (entry.shift & 63)) + entry.addend);
}

// 63 if the entry ends the block, else 0: or-ing it into a place moves to the block's last.
STOKER_INLINE uint32_t end_mask(const Entry& entry) {
  return static_cast<uint32_t>(entry.shift) >> 26;
}

STOKER_INLINE void require_valid(bool condition) {
  if (!condition) [[unlikely]] {
    throw Declined{"damaged JPEG scan"};
  }
}

struct CodeWord {
  int word, length, symbol;
};

STOKER_INLINE bool starts_with_code(const Code& code, uint64_t bits) {
  return static_cast<int32_t>(bits >> (64 - kMaxCodeLength)) < code.limits[kMaxCodeLength];
}

// Throws Declined if the bits are not a code.
STOKER_INLINE CodeWord search_code(const Code& code, uint64_t bits) {
  const auto padded = static_cast<int32_t>(bits >> (64 - kMaxCodeLength));
  int length = 1;
  for (int n = 1; n <= kMaxCodeLength; ++n) length += padded >= code.limits[n];
  require_valid(length <= kMaxCodeLength);
  const int word = padded >> (kMaxCodeLength - length);
  return {word, length, code.symbols[word + code.offsets[length]]};
}

// Decodes one symbol that the tables do not hold.
STOKER_INLINE Entry decode_long_symbol(const Code& code, bool dc, uint64_t bits) {
  const auto [word, length, symbol] = search_code(code, bits);
  const int run = symbol >> 4, size = symbol & 15;
  const bool ends_block = !dc && size == 0 && run != 15;
  const int negative = static_cast<int>(static_cast<int64_t>(~bits << length) >> 63);
  return {.shift = Entry::shift_for(length + size, ends_block),
          .advance = static_cast<uint8_t>(ends_block ? 1 : run + 1),
          .addend = static_cast<uint16_t>((negative & (1 - (1 << size))) - (word << size)),
          .leading = 0};
}
