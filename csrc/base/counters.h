#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

namespace stoker {

enum Stage {
  kRead,
  kCache,
  kLookUp,
  kIndex,
  kTables,
  kHuffman,
  kIdct,
  kInflate,
  kUnfilter,
  kColour,
  kResize,
  kAugment,
  kOutput,
  kMasks,
  kMix,
  kPython,
  kStages
};

constexpr const char* kStageNames[kStages] = {
    "read",     "cache",  "look up", "index",   "tables", "huffman", "idct", "inflate",
    "unfilter", "colour", "resize",  "augment", "output", "masks",   "mix",  "python"};

// Shares out one thread's wall time among the stages of a sample.
class StageClock {
 public:
  using Nanoseconds = std::array<int64_t, kStages>;

  // Unless `detailed`, all the time goes to this one stage: for tiny images, reading the clock
  // would cost as much as the work.
  void start(Stage stage, bool detailed = true) {
    stage_ = stage;
    detailed_ = detailed;
    running_ = true;
    since_ = Clock::now();
  }

  void enter(Stage stage) {
    if (detailed_ && stage != stage_) switch_to(stage);
  }

  // Counts no time from now until the next `start`.
  void stop() {
    if (std::exchange(running_, false)) switch_to(stage_);
    detailed_ = false;
  }

  // Returns the times since the last call.
  Nanoseconds take() {
    if (running_) switch_to(stage_);
    return std::exchange(spent_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;

  void switch_to(Stage stage) {
    const Clock::time_point now = Clock::now();
    spent_[stage_] += std::chrono::nanoseconds(now - std::exchange(since_, now)).count();
    stage_ = stage;
  }

  Nanoseconds spent_{};
  bool running_ = false;
  bool detailed_ = false;
  Stage stage_ = kRead;
  Clock::time_point since_ = Clock::now();
};

// The counts and the times of one sample, or of one batch.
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
