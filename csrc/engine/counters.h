#pragma once

#include "base/stage_clock.h"

namespace stoker {

// What one sample, or one batch, took.
struct Counters {
  int64_t index_hits = 0;
  int64_t index_misses = 0;
  int64_t cache_hits = 0;
  int64_t cache_misses = 0;
  StageClock::Nanoseconds nanoseconds{};

  void add(const Counters& other) {
    index_hits += other.index_hits;
    index_misses += other.index_misses;
    cache_hits += other.cache_hits;
    cache_misses += other.cache_misses;
    for (int stage = 0; stage < kStages; ++stage) nanoseconds[stage] += other.nanoseconds[stage];
  }
};

}  // namespace stoker
