#include "plan/mixing.h"

#include <cmath>

#include "base/distributions.h"

namespace stoker {
namespace {

// Draws a range of about sqrt(1 - share) of the side, around a random pixel.
Range cut_range(int side, double share, Library library, Random& random) {
  const int centre = random.below(side), length = static_cast<int>(side * std::sqrt(1 - share));
  const int after = library == Library::kTimm ? (length + 1) / 2 : length / 2;
  return Range{centre - length / 2, centre + after}.intersection({0, side});
}

// Draws a range that is wholly inside the side, and between two fractions of it long.
Range cut_range(int side, Interval fractions, Random& random) {
  const int least = static_cast<int>(side * fractions.low),
            end = static_cast<int>(side * fractions.high);
  const int length = least + random.below(std::max(end - least, 1));
  return Range{0, length}.shifted(random.below(side - length + 1));
}

Blend draw_blend(const Mix& mix, Size image, Random& random) {
  if (!random.chance(mix.probability)) return {};
  const MixMethod method = mix.methods[weighted_choice(mix.weights, random)];
  const double share = dirichlet(method.alpha, 2, random)[0];
  if (!method.cuts) return {.share = share};
  const auto cut = [&](int side) {
    return mix.cut_sides ? cut_range(side, *mix.cut_sides, random)
                         : cut_range(side, share, mix.library, random);
  };
  const Box box{cut(image.width), cut(image.height)};
  const double kept =
      1 - double(box.x.size()) * box.y.size() / (double(image.width) * image.height);
  return {.share = mix.corrects_share || mix.cut_sides ? kept : share, .box = box};
}

}  // namespace

std::vector<Blend> draw_blends(const Mix& mix, SampleKey first, Size image) {
  Random random(make_key({kMixing, first.seed, first.epoch, first.position}));
  const int count = first.batch_size;
  std::vector<Blend> blends(count);
  for (int i = 0; i < count; ++i) {
    const int partner = mix.library == Library::kTimm ? count - 1 - i : (i + count - 1) % count;
    const int same_as = mix.mode == MixMode::kBatch ? 0 : mix.mode == MixMode::kPair ? partner : i;
    blends[i] = same_as < i ? blends[same_as] : draw_blend(mix, image, random);
    blends[i].partner = partner;
  }
  // The middle of an odd batch, or a batch of one, has nothing to be mixed with.
  for (int i = 0; i < count; ++i) {
    if (blends[i].partner == i) blends[i] = {.partner = i};
  }
  return blends;
}

}  // namespace stoker
