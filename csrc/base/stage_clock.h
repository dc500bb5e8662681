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
  kColour,
  kResize,
  kAugment,
  kOutput,
  kMix,
  kPython,
  kStages
};

constexpr const char* kStageNames[kStages] = {"read",    "cache", "look up", "index",  "tables",
                                              "huffman", "idct",  "colour",  "resize", "augment",
                                              "output",  "mix",   "python"};

// Shares out one thread's wall time among the stages of a sample.
class StageClock {
 public:
  using Nanoseconds = std::array<int64_t, kStages>;

  // Unless `detailed`, all the time goes to this one stage: for tiny images, reading the clock
  // would cost as much as the work.
  void start(Stage stage, bool detailed = true) {
    stage_ = stage;
    detailed_ = detailed;
    since_ = Clock::now();
  }

  void enter(Stage stage) {
    if (detailed_ && stage != stage_) switch_to(stage);
  }

  // The times since the last call.
  Nanoseconds take() {
    switch_to(stage_);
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
  bool detailed_ = true;
  Stage stage_ = kRead;
  Clock::time_point since_ = Clock::now();
};

}  // namespace stoker
