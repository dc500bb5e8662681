#pragma once

#include <cstdint>

namespace stoker {

// Tells contents apart. It guards against change and damage, not against an adversary.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Digest&) const = default;
};

}  // namespace stoker
