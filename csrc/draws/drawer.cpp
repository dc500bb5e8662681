#include "draws/drawer.h"

#include <cmath>
#include <stdexcept>

namespace stoker {
namespace {

constexpr int kMaxSide = 1 << 28;

}  // namespace

int round_to_int(double value) {
  return static_cast<int>(std::nearbyint(std::clamp<double>(value, -kMaxSide, kMaxSide)));
}

void draw_routes(const Plan& plan, SampleKey key, Size image, Routes& routes, Draws* trace) {
  const int views = static_cast<int>(plan.views.size());
  Drawer drawer(key, trace);
  drawer.draw_route(plan.shared, image, key.slot, key.batch_size, routes.shared);
  routes.views.resize(views);
  for (int i = 0; i < views; ++i) {
    const size_t before = trace ? trace->size() : 0;
    drawer.draw_route(plan.views[i].ops, routes.shared.size, i * key.batch_size + key.slot,
                      views * key.batch_size, routes.views[i]);
    if (trace && views > 1 && trace->size() > before)
      trace->insert(trace->begin() + before, {"View", {{"index", i}}});
  }
}

Moves draw_moves(const Plan& plan, SampleKey key, Size image) {
  if (plan.views.size() != 1 || !plan.shared.empty())
    throw std::invalid_argument("boxes go with one view");
  Moves moves;
  Route route;
  Drawer(key, nullptr, &moves)
      .draw_route(plan.views[0].ops, image, key.slot, key.batch_size, route);
  return moves;
}

void Drawer::draw_route(const ops::Ops& ops, Size image, int row, int rows, Route& route) {
  route.steps.clear();
  route.patches.clear();
  route.size = image;
  route_ = &route;
  row_ = row;
  rows_ = rows;
  for (outermost_op_ = 0; outermost_op_ < ops.size(); ++outermost_op_) draw_one(ops[outermost_op_]);
}

void Drawer::draw_one(const ops::Op& op) {
  std::visit([this](const auto& known) { draw(known); }, op.value);
}

// These ops draw from their container, so whether they run leaves the draws of later ones alone.
void Drawer::draw_inside(const ops::Ops& ops, Random& container) {
  Random* const outer = std::exchange(container_, &container);
  for (const ops::Op& op : ops) draw_one(op);
  container_ = outer;
}

// Only random ops are counted, so adding a fixed one leaves the draws of the others alone.
Random Drawer::next_random() {
  return Random(container_ ? container_->bits() : extend_key(key_, random_ops_++));
}

void Drawer::add(const Step::Action& action, Size output) {
  if (output.width <= 0 || output.height <= 0) refuse("the transform leaves no pixels of");
  if (output.width >= kMaxSide || output.height >= kMaxSide)
    refuse("the result would be too large for");
  route_->steps.push_back({action, size(), output});
  route_->size = output;
}

void Drawer::note(std::string_view name, Note::Fields fields) {
  trace_->emplace_back(name, std::move(fields));
}

void Drawer::move(Move::Kind kind, Box output) {
  if (moves_) moves_->push_back({kind, outermost_op_, size(), output});
}

void Drawer::warp(const Warp& warp, Size output) {
  move(Move::kWarp, Box::whole(output));
  if (moves_) moves_->back().warp = warp;
  add(warp, output);
}

void Drawer::refuse(std::string_view problem) const {
  throw std::invalid_argument(std::string(problem) + " an image of " +
                              std::to_string(size().width) + " x " + std::to_string(size().height));
}

void Drawer::draw(const ops::RandomApply& op) {
  Random random = next_random();
  const bool applied = random.chance(op.probability);
  if (trace_) note("RandomApply", {{"applied", applied}});
  if (applied) draw_inside(op.ops, random);
}

void Drawer::draw(const ops::RandomChoice& op) {
  Random random = next_random();
  const int index = weighted_choice(op.weights, random);
  if (trace_) note("RandomChoice", {{"index", index}});
  draw_inside(op.branches[index], random);
}

void Drawer::draw(const ops::RandomOrder& op) {
  Random random = next_random();
  std::vector<int> order(op.branches.size());
  shuffle(order, random);
  if (trace_) note("RandomOrder", {{"order", Note::list(order)}});
  for (int index : order) draw_inside(op.branches[index], random);
}

}  // namespace stoker
