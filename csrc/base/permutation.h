#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "base/random.h"

namespace stoker {

// A shuffle of [0, size) with no table: any position's element costs O(1).
// A Feistel network permutes the enclosing power of four; results outside the range go through it
// again until they land inside (cycle walking).
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t key) : size_(size), half_bits_(half_bits_for(size)) {
    Random random(key);
    for (uint64_t& round_key : round_keys_) round_key = random.bits();
  }

  // Replaces each position by its element. Each pass takes all that are still outside, with no
  // branch on any one of them, so the CPU works on many at once.
  void apply(std::span<uint64_t> positions) const {
    std::vector<size_t> outside(positions.size());
    std::iota(outside.begin(), outside.end(), 0);
    while (!outside.empty()) {
      for (int round = 0; round < kRounds; ++round) {
        for (size_t i : outside) positions[i] = after_round(positions[i], round_keys_[round]);
      }
      size_t count = 0;
      for (size_t i : outside) {
        outside[count] = i;
        count += positions[i] >= size_;
      }
      outside.resize(count);
    }
  }

  // The position at which `apply` gives this element.
  uint64_t position_of(uint64_t element) const {
    do {
      for (int round = kRounds; round-- > 0;)
        element = swapped(after_round(swapped(element), round_keys_[round]));
    } while (element >= size_);
    return element;
  }

 private:
  static constexpr int kRounds = 8;
  // A narrower network reaches some orders of a tiny dataset far more often than others.
  static constexpr int kMinHalfBits = 4;

  static int half_bits_for(uint64_t size) {
    return std::max(kMinHalfBits, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  }

  uint64_t after_round(uint64_t value, uint64_t key) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    const uint64_t left = value >> half_bits_, right = value & mask;
    return right << half_bits_ | (left ^ (scramble(key ^ right) & mask));
  }

  uint64_t swapped(uint64_t value) const {
    return (value & ((uint64_t{1} << half_bits_) - 1)) << half_bits_ | value >> half_bits_;
  }

  uint64_t size_;
  int half_bits_;
  uint64_t round_keys_[kRounds];
};

}  // namespace stoker
