#pragma once

#include "plan/step_builder.h"

// Ops that reorder the channels.

namespace stoker::ops {

// For each channel of the result, the channel of the input that it is a copy of.
using ChannelOrder = std::array<int, kRgb>;

struct PermuteChannelsStep {
  ChannelOrder order;

  // Each pixel depends only on itself, so the step needs no more than the window that is wanted.
  std::optional<Box> input_window(StepState& step) const { return step.output_window; }

  void apply(Canvas& canvas, StepState&) const {
    const Image from = canvas.pixels();
    if (from.channels == 1) return;  // It stands for three equal channels.
    const Image to = canvas.new_pixels(from.size);
    for (int y = 0; y < to.size.height; ++y) {
      for (int c = 0; c < kRgb; ++c)
        std::memcpy(to.line(y, c), from.line(y, order[c]), to.size.width);
    }
  }
};

// Draws an order of the channels, adds its step, and returns it for the trace.
inline TraceValue add_permutation(StepBuilder& steps, bool single_channel, Random& random) {
  ChannelOrder order{};
  const std::span<int> drawn(order.data(), single_channel ? 1 : kRgb);
  shuffle(drawn, random);
  if (!std::ranges::is_sorted(drawn)) steps.add(PermuteChannelsStep{order});
  return steps.is_tracing() ? TraceValue::list(drawn) : TraceValue();
}

struct RandomChannelPermutation {
  bool single_channel;
  STOKER_FIELDS(RandomChannelPermutation, single_channel)

  Traits traits() const { return {.is_random = true}; }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const TraceValue permutation = add_permutation(steps, single_channel, random);
    if (steps.is_tracing()) steps.trace(kName, {{"permutation", permutation}});
  }
};

}  // namespace stoker::ops
