#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

namespace stoker {

enum Stage {
  kRead,
  kLookUp,
  kIndex,
  kTables,
  kHuffman,
  kIdct,
  kColour,
  kResize,
  kOutput,
  kPython,
  kStages
};

constexpr const char* kStageNames[kStages] = {"read", "look up", "index",  "tables", "huffman",
                                              "idct", "colour",  "resize", "output", "python"};

// Shares out one thread's wall time among the stages of a sample.
class StageClock {
 public:
  using Nanoseconds = std::array<int64_t, kStages>;

  void start(Stage stage) {
    stage_ = stage;
    since_ = Clock::now();
  }

  void enter(Stage stage) {
    const Clock::time_point now = Clock::now();
    spent_[stage_] += std::chrono::nanoseconds(now - std::exchange(since_, now)).count();
    stage_ = stage;
  }

  // The times since the last call.
  Nanoseconds take() {
    enter(stage_);
    return std::exchange(spent_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;

  Nanoseconds spent_{};
  Stage stage_ = kRead;
  Clock::time_point since_ = Clock::now();
};

}  // namespace stoker
