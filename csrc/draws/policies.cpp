// RandAugment, TrivialAugment, AutoAugment and AugMix, of torchvision and of timm.

#include <cmath>

#include "draws/drawer.h"
#include "draws/matrices.h"

namespace stoker {
namespace {

constexpr double kLevels = 10;  // timm's scale of magnitudes
constexpr double kLeastSpread = 0.1;

bool is_warp(Effect effect) { return effect >= Effect::kRotate; }

double strength(const ops::Bins& bins, int, Random& random) { return choice(bins.values, random); }

// int(torch.linspace(0, fraction * side, count)[bin]). torch fills the second half from the end.
double strength(const ops::BinsOfSide& bins, int side, Random& random) {
  const int bin = bins.used.begin + random.below(bins.used.size());
  const auto end = static_cast<float>(bins.fraction * side);
  if (bin == 0) return 0;
  const float step = end / (bins.count - 1);
  return std::trunc(bin < bins.count / 2 ? step * bin
                                         : std::fma(-step, float(bins.count - 1 - bin), end));
}

double strength(const ops::Level& level, int side, Random& random) {
  double magnitude = level.magnitude;
  if (std::isinf(level.deviation)) {
    magnitude *= random.uniform();
  } else if (level.deviation > 0) {
    magnitude += level.deviation * normal(random);
  }
  double value = std::max(0., std::min(magnitude, level.most)) / kLevels * level.gain;
  if (level.of_side) value *= side;
  if (level.spread) value = random.uniform(kLeastSpread, std::min(value, level.gain));
  return level.whole ? std::trunc(value) : value;
}

// timm's weights for blending the chains in one after another, to the same effect as summing them.
std::vector<float> blended_weights(std::vector<float> weights, float share) {
  float left = 1;
  for (size_t i = weights.size(); i-- > 0;) {
    weights[i] = left > 0 ? std::min(1.f, weights[i] * share / left) : 0;
    left *= 1 - weights[i];
  }
  return weights;
}

}  // namespace

void Drawer::augment(const ops::Augmentation& op, Random& random, Note::List& applied) {
  if (!random.chance(op.probability)) return;
  const int side = op.effect == Effect::kTranslateY ? size().height : size().width;
  double value = std::visit([&](const auto& s) { return strength(s, side, random); }, op.strength);
  if (op.is_signed && random.chance(0.5)) value = -value;
  value = std::clamp(op.offset + value, op.limits.low, op.limits.high);
  const Filter filter = choice(op.filters, random);
  if (is_warp(op.effect)) {
    warp(policy_warp(op, value, filter, size()), size());
  } else {
    adjust(op.effect, value, op.dialect);
  }
  if (!trace_) return;
  Note::Fields fields{{"name", kEffectNames[static_cast<int>(op.effect)]}, {"value", value}};
  if (is_warp(op.effect)) fields.emplace_back("interpolation", filter_name(filter));
  applied.push_back(fields);
}

void Drawer::draw(const ops::RandAugment& op) {
  Random random = next_random();
  Note::List applied;
  std::vector<double> weights = op.weights;
  for (int i = 0; i < op.count; ++i) {
    if (weights.empty()) {
      augment(choice(op.choices, random), random, applied);
    } else {
      const int index = weighted_choice(weights, random);
      weights[index] = 0;  // With weights, timm draws without replacement.
      augment(op.choices[index], random, applied);
    }
  }
  if (trace_) note(op.name, {{"ops", applied}});
}

void Drawer::draw(const ops::AutoAugment& op) {
  Random random = next_random();
  Note::List applied;
  for (const ops::Augmentation& entry : choice(op.policies, random))
    augment(entry, random, applied);
  if (trace_) note("AutoAugment", {{"ops", applied}});
}

void Drawer::draw(const ops::AugMix& op) {
  if (moves_) refuse("AugMix blends several warps, so no target can follow");
  Random random = next_random();
  const float share = dirichlet(op.alpha, 2, random)[0];
  const std::vector<float> drawn = dirichlet(op.alpha, op.width, random);
  const std::vector<float> weights =
      op.blending == ops::Blending::kTimmBlended ? blended_weights(drawn, share) : drawn;
  Note::List chains;
  add(steps::BeginMix{op.blending, share});
  for (int i = 0; i < op.width; ++i) {
    Note::List applied;
    const int depth = op.depth > 0 ? op.depth : 1 + random.below(3);
    for (int j = 0; j < depth; ++j) augment(choice(op.choices, random), random, applied);
    add(steps::EndChain{weights[i], i + 1 == op.width});
    if (trace_) chains.push_back(Note::Fields{{"weight", double{drawn[i]}}, {"ops", applied}});
  }
  if (trace_) note("AugMix", {{"share", double{share}}, {"chains", chains}});
}

}  // namespace stoker
