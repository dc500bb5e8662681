#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/random.h"

namespace stoker {

// A shuffle of [0, size) with no table: any position's element costs O(1).
// A Feistel network permutes the enclosing power of four; results outside the range go through it
// again until they land inside (cycle walking).
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t key)
      : size_(size), key_(key), half_bits_(half_bits_for(size)) {}

  uint64_t operator[](uint64_t position) const {
    do position = encrypt(position);
    while (position >= size_);
    return position;
  }

 private:
  static constexpr int kRounds = 8;
  // A narrower network reaches some orders of a tiny data set far more often than others.
  static constexpr int kMinHalfBits = 4;

  static int half_bits_for(uint64_t size) {
    return std::max(kMinHalfBits, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  }

  uint64_t encrypt(uint64_t value) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    uint64_t left = value >> half_bits_;
    uint64_t right = value & mask;
    Random round_keys(key_);
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t mixed = left ^ (scramble(round_keys.bits() ^ right) & mask);
      left = right;
      right = mixed;
    }
    return left << half_bits_ | right;
  }

  uint64_t size_;
  uint64_t key_;
  int half_bits_;
};

}  // namespace stoker
