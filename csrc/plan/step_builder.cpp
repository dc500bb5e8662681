#include "plan/step_builder.h"

#include <cmath>
#include <stdexcept>

namespace stoker {

int round_to_int(double value) {
  return static_cast<int>(std::nearbyint(std::fmin(std::fmax(value, -kMaxSide), kMaxSide)));
}

void draw_plan(const Plan& plan, SampleKey key, Size image, DrawnPlan& drawn, Trace* trace) {
  const int views = static_cast<int>(plan.views.size());
  StepBuilder builder(key, trace, false);
  builder.draw(plan.shared, image, key.slot, key.batch_size, drawn.shared);
  drawn.views.resize(views);
  for (int i = 0; i < views; ++i) {
    const size_t before = trace ? trace->size() : 0;
    builder.draw(plan.views[i].ops, drawn.shared.size, i * key.batch_size + key.slot,
                 views * key.batch_size, drawn.views[i]);
    if (trace && views > 1 && trace->size() > before)
      trace->insert(trace->begin() + before, {"View", {{"index", i}}});
  }
}

Moves draw_moves(const Plan& plan, SampleKey key, Size image) {
  if (plan.views.size() != 1 || !plan.shared.empty())
    throw std::invalid_argument("a target can only follow a plan with one view");
  StepList list;
  StepBuilder builder(key, nullptr, true);
  builder.draw(plan.views[0].ops, image, key.slot, key.batch_size, list);
  return std::move(builder.moves());
}

void StepBuilder::draw(const Ops& ops, Size image, int row, int rows, StepList& list) {
  list.steps.clear();
  list.patches.clear();
  list.size = image;
  list_ = &list;
  row_ = row;
  rows_ = rows;
  for (outermost_op_ = 0; outermost_op_ < ops.size(); ++outermost_op_)
    ops[outermost_op_].draw(*this);
}

bool StepBuilder::applies(std::string_view name, Probability probability) {
  if (!probability) return true;
  const bool applied = next_random().chance(*probability);
  if (is_tracing()) trace(name, {{"applied", applied}});
  return applied;
}

void StepBuilder::draw_inside(const Ops& ops, Random& container) {
  Random* const outer = std::exchange(container_, &container);
  for (const Op& op : ops) op.draw(*this);
  container_ = outer;
}

void StepBuilder::trace(std::string_view name, TraceValue::Fields fields) {
  trace_->emplace_back(name, std::move(fields));
}

void StepBuilder::record_move(const char* kind, Size output, TraceValue::Fields details) {
  moves_.push_back({kind, outermost_op_, size(), output, std::move(details)});
}

void StepBuilder::check_size(Size output) const {
  if (output.width <= 0 || output.height <= 0) refuse("the transform leaves no pixels of");
  if (output.width >= kMaxSide || output.height >= kMaxSide)
    refuse("the result would be too large for");
}

void StepBuilder::refuse(std::string_view problem) const {
  throw std::invalid_argument(std::string(problem) + " an image of " +
                              std::to_string(size().width) + " x " + std::to_string(size().height));
}

}  // namespace stoker
