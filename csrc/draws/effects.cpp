// The single ops that change colours or warp the picture.

#include "draws/drawer.h"
#include "draws/matrices.h"

namespace stoker {

void Drawer::adjust(Effect effect, double value, ops::Dialect dialect) {
  if (effect == Effect::kSharpness) {
    if (size().width > 2 && size().height > 2) add(steps::Sharpen{value, dialect.arithmetic()});
  } else if (effect == Effect::kBoxBlur) {
    add(steps::BoxBlur{value});
  } else if (effect != Effect::kIdentity) {
    add(Adjustment{effect, value, dialect.arithmetic(), dialect.single_channel});
  }
}

void Drawer::draw(const ops::Adjust& op) {
  const bool applied = !op.probability || next_random().chance(*op.probability);
  if (trace_ && op.probability) note(op.name, {{"applied", applied}});
  if (applied) adjust(op.effect, op.value, op.dialect);
}

void Drawer::draw(const ops::ColorJitter& op) {
  constexpr Effect kEffects[] = {Effect::kBrightness, Effect::kContrast, Effect::kSaturation,
                                 Effect::kHue};
  Random random = next_random();
  std::array<int, 4> order;
  shuffle(order, random);
  Note factors[4];
  for (int i : order) {
    if (!op.ranges[i]) continue;
    const double factor = uniform_float(*op.ranges[i], random);
    factors[i] = factor;
    adjust(kEffects[i], factor, op.dialect);
  }
  if (!trace_) return;
  note("ColorJitter", {{"order", Note::list(order)},
                       {"brightness", factors[0]},
                       {"contrast", factors[1]},
                       {"saturation", factors[2]},
                       {"hue", factors[3]}});
}

void Drawer::draw(const ops::GaussianBlur& op) {
  if (op.kernel.width / 2 >= size().width || op.kernel.height / 2 >= size().height)
    refuse("the blur's kernel is too large for");
  Random random = next_random();
  const double sigma = uniform_float(op.sigma, random);
  if (trace_) note("GaussianBlur", {{"sigma", sigma}});
  add(steps::GaussianBlur{op.kernel, sigma});
}

void Drawer::draw(const ops::RandomRotation& op) {
  Random random = next_random();
  const double angle = uniform_float(op.degrees, random);
  if (trace_) note("RandomRotation", {{"angle", angle}});
  const auto [turn, output] = rotation(size(), angle, op.filter, op.expand, op.centre, op.fill);
  warp(turn, output);
}

void Drawer::draw(const ops::RandomAffine& op) {
  Random random = next_random();
  const auto shift = [&](double most) { return round_to_int(random.uniform(-most, most)); };
  const double angle = uniform_float(op.degrees, random);
  const int across = shift(op.translate.x * size().width);
  const int down = shift(op.translate.y * size().height);
  const double scale = uniform_float(op.scale, random);
  const ops::Point shear{uniform_float(op.shear_x, random), uniform_float(op.shear_y, random)};
  if (trace_) {
    note("RandomAffine", {{"angle", angle},
                          {"translate", Note::List{across, down}},
                          {"scale", scale},
                          {"shear", Note::List{shear.x, shear.y}}});
  }
  const ops::Point centre = op.centre.value_or(ops::Point{size().width * 0.5, size().height * 0.5});
  const Affine affine{centre, angle, {double(across), double(down)}, scale, shear};
  warp({affine.matrix(op.library), op.filter, op.fill}, size());
}

}  // namespace stoker
