#pragma once

#include <cstring>

#include "jpeg/huffman_tables.h"
#include "simd/portability.h"

// Reading bits and symbols one at a time.

namespace stoker::jpeg {

// Returns at least 57 bits of the stream from `bit` on, at the top of the result.
STOKER_INLINE uint64_t read_bits(const uint8_t* stream, size_t bit) {
  uint64_t bits;
  std::memcpy(&bits, stream + bit / 8, sizeof bits);
  return __builtin_bswap64(bits) << (bit % 8);
}

// Reads a stream from start to end. The next bits are in a register, where a lookup need not wait
// for a load.
class BitReader {
 public:
  static constexpr int kAtLeast = 56;  // bits are held after `top_up`

  STOKER_INLINE BitReader(const uint8_t* stream, size_t bit) : stream_(stream) { seek(bit); }

  STOKER_INLINE void seek(size_t bit) {
    next_ = stream_ + bit / 8;
    bits_ = held_ = 0;
    top_up();
    drop(bit % 8);
  }

  STOKER_INLINE size_t position() const { return 8 * size_t(next_ - stream_) - held_; }

  // The bits that are held, at the top of the result.
  STOKER_INLINE uint64_t peek() const { return bits_; }

  STOKER_INLINE void drop(size_t count) {
    bits_ <<= count;
    held_ -= count;
  }

  STOKER_INLINE uint64_t take(size_t count) {
    const uint64_t taken = bits_ >> 1 >> (~count & 63);
    drop(count);
    return taken;
  }

  STOKER_INLINE void top_up() {
    bits_ |= read_bits(next_, 0) >> held_;
    next_ += (63 - held_) / 8;
    held_ |= kAtLeast;
  }

 private:
  const uint8_t* stream_;
  const uint8_t* next_;
  uint64_t bits_;
  size_t held_;
};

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

}  // namespace stoker::jpeg
