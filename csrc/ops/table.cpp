// The code of every op is compiled here.

#include "ops/table.h"

namespace stoker {

Traits Op::traits() const {
  return std::visit([](const auto& op) { return op.traits(); }, value_->op);
}

MaybeSize Op::output_size(MaybeSize input) const {
  const auto size_after = [&](const auto& op) -> MaybeSize {
    if constexpr (requires { op.output_size(input); }) return op.output_size(input);
    return input;
  };
  const MaybeSize size = std::visit(size_after, value_->op);
  // An op that leaves no pixels fails at its draw, where the error can name the sample.
  return size && size->width > 0 && size->height > 0 ? size : std::nullopt;
}

void Op::draw(StepBuilder& steps) const {
  std::visit([&](const auto& op) { op.draw(steps); }, value_->op);
}

}  // namespace stoker
