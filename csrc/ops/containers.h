#pragma once

#include "plan/step_builder.h"

// Ops that decide which other ops run.

namespace stoker::ops {

inline Traits container_traits(std::span<const Ops> branches) {
  Traits traits{.is_random = true, .works_on_bytes = false};
  for (const Ops& branch : branches) {
    for (const Op& op : branch) traits.include(op.traits());
  }
  return traits;
}

inline MaybeSize size_after(const Ops& ops, MaybeSize size) {
  for (const Op& op : ops) size = op.output_size(size);
  return size;
}

// Returns `expected` if every branch gives that size, and otherwise nothing.
inline MaybeSize common_size(std::span<const Ops> branches, MaybeSize input, MaybeSize expected) {
  const auto agrees = [&](const Ops& branch) { return size_after(branch, input) == expected; };
  return std::ranges::all_of(branches, agrees) ? expected : std::nullopt;
}

struct RandomApply {
  double probability;
  Ops ops;
  STOKER_FIELDS(RandomApply, probability, ops)

  Traits traits() const { return container_traits({&ops, 1}); }

  MaybeSize output_size(MaybeSize input) const {
    return probability < 1 ? common_size({&ops, 1}, input, input) : size_after(ops, input);
  }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const bool applied = random.chance(probability);
    if (steps.is_tracing()) steps.trace(kName, {{"applied", applied}});
    if (applied) steps.draw_inside(ops, random);
  }
};

struct RandomChoice {
  std::vector<double> weights;
  std::vector<Ops> branches;
  STOKER_FIELDS(RandomChoice, weights, branches)

  Traits traits() const { return container_traits(branches); }

  MaybeSize output_size(MaybeSize input) const {
    return common_size(branches, input, size_after(branches.at(0), input));
  }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    const int index = weighted_choice(weights, random);
    if (steps.is_tracing()) steps.trace(kName, {{"index", index}});
    steps.draw_inside(branches.at(index), random);
  }
};

struct RandomOrder {
  std::vector<Ops> branches;
  STOKER_FIELDS(RandomOrder, branches)

  Traits traits() const { return container_traits(branches); }
  MaybeSize output_size(MaybeSize input) const { return common_size(branches, input, input); }

  void draw(StepBuilder& steps) const {
    Random random = steps.next_random();
    std::vector<int> order(branches.size());
    shuffle(order, random);
    if (steps.is_tracing()) steps.trace(kName, {{"order", TraceValue::list(order)}});
    for (int index : order) steps.draw_inside(branches[index], random);
  }
};

}  // namespace stoker::ops
