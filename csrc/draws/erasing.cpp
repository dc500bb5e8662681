// RandomErasing and Cutout.

#include <cmath>

#include "draws/drawer.h"

namespace stoker {
namespace {

constexpr int kAttempts = 10;

std::optional<Box> random_region(const ops::RandomErasing& op, int count, Size image,
                                 Random& random) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area =
        random.uniform(op.scale.low, op.scale.high) * image.width * image.height / count;
    const double ratio = log_uniform(op.ratio, random);
    const Size size{round_to_int(std::sqrt(area / ratio)), round_to_int(std::sqrt(area * ratio))};
    if (size.width < image.width && size.height < image.height) {
      const int top = random.below(image.height - size.height + 1);
      return Box::at(random.below(image.width - size.width + 1), top, size);
    }
  }
  return std::nullopt;
}

}  // namespace

void Drawer::erase(Box box, const ops::Eraser& eraser, Random& random, Note::List& regions) {
  if (box.x.size() == 0 || box.y.size() == 0) return;
  Patch patch{box, eraser.value, std::nullopt};
  if (eraser.filling == ops::Filling::kNoise) patch.noise = random.bits();
  if (eraser.filling == ops::Filling::kRandomColour) {
    for (float& value : patch.value) value = normal(random);
  }
  if (eraser.on_floats) {
    route_->patches.push_back(patch);
  } else {
    const auto [red, green, blue] = patch.value;
    add(steps::Fill{box, {uint8_t(red), uint8_t(green), uint8_t(blue)}});
  }
  if (!trace_) return;
  const std::vector<double> colour(patch.value.begin(), patch.value.begin() + eraser.channels);
  Note::Fields fields = Note::box(box);
  fields.emplace_back("value",
                      patch.noise ? Note(Note::Noise{patch, eraser.channels}) : Note::list(colour));
  regions.push_back(fields);
}

void Drawer::draw(const ops::RandomErasing& op) {
  Random random = next_random();
  Note::List regions;
  const bool spared = op.splits > 1 && row_ < rows_ / op.splits;
  if (!spared && random.chance(op.probability)) {
    const int count = op.counts.begin + random.below(op.counts.size());
    for (int i = 0; i < count; ++i) {
      if (const auto box = random_region(op, count, size(), random))
        erase(*box, op.eraser, random, regions);
    }
  }
  if (trace_) note("RandomErasing", {{"regions", regions}});
}

void Drawer::draw(const ops::Cutout& op) {
  Random random = next_random();
  Note::List regions;
  const int count = random.chance(op.probability) ? op.count : 0, half = op.length / 2;
  for (int i = 0; i < count; ++i) {
    const int y = random.below(size().height), x = random.below(size().width);
    const Box square{{x - half, x + half}, {y - half, y + half}};
    erase(square.intersection(Box::whole(size())), op.eraser, random, regions);
  }
  if (trace_) note("Cutout", {{"regions", regions}});
}

}  // namespace stoker
