#pragma once

#include <cstdint>
#include <initializer_list>

// Every shuffle and draw comes from here. A saved state means "these numbers from now on", so
// this arithmetic is part of the state's format and must never change.

namespace stoker {

constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Parts are chained, never added: seed 1 at epoch 0 must not equal seed 0 at epoch 1.
constexpr uint64_t extend_key(uint64_t key, uint64_t part) {
  return scramble((key ^ part) + kGoldenRatio);
}

constexpr uint64_t make_key(std::initializer_list<uint64_t> parts) {
  uint64_t key = 0;
  for (uint64_t part : parts) key = extend_key(key, part);
  return key;
}

// Keeps the uses of one seed apart.
enum Purpose : uint64_t {
  kShuffling = 1,
  kDrawing = 2,
  kSeedingPython = 3,
  kMixing = 4,
  kWeighting = 5
};

struct Interval {
  double low, high;
};

class Random {
 public:
  explicit Random(uint64_t key) : state_(key) {}

  uint64_t bits() { return scramble(state_ += kGoldenRatio); }

  // Returns a number in [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  double uniform(double low, double high) { return low + (high - low) * uniform(); }

  bool chance(double probability) { return uniform() < probability; }

  // Returns a number in [0, count).
  int below(int count) { return static_cast<int>(bits() % static_cast<uint64_t>(count)); }

 private:
  uint64_t state_;
};

}  // namespace stoker
