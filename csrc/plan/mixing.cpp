#include "plan/mixing.h"

#include <cmath>
#include <cstring>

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

namespace {

class Mixer {
 public:
  Mixer(const Kernels& kernels, std::span<const Blend> blends, Layout layout, ItemType type,
        uint8_t* images)
      : kernels_(kernels),
        blends_(blends),
        layout_(layout),
        type_(type),
        item_bytes_(
            with_items(type, []<class Items>(Items) { return sizeof(typename Items::Stored); })),
        images_(images) {}

  size_t image_bytes() const { return layout_.items() * item_bytes_; }

  // Each image is overwritten only after it has served as a partner, except for the first. So
  // what the last one needs of that is set aside.
  void mix_cycle(std::span<const int> cycle) {
    const Blend& last = blends_[cycle.back()];
    uint8_t* const saved = saved_.reserve(image_bytes());
    if (last.box) {
      copy_box(image(cycle.front()), *last.box, saved);
    } else if (last.share != 1) {
      std::memcpy(saved, image(cycle.front()), image_bytes());
    }
    for (int i : cycle)
      mix(i == cycle.back() ? saved : image(blends_[i].partner), blends_[i], image(i));
  }

 private:
  uint8_t* image(int i) const { return images_ + i * image_bytes(); }

  void mix(const uint8_t* partner, const Blend& blend, uint8_t* to) const {
    if (blend.box) return copy_box(partner, *blend.box, to);
    if (blend.share != 1) kernels_.mix_items(type_, partner, blend.share, layout_.items(), to);
  }

  void copy_box(const uint8_t* from, Box box, uint8_t* to) const {
    const size_t bytes = box.x.size() * layout_.column_stride() * item_bytes_;
    for (int c = 0; c < (layout_.channels_last ? 1 : layout_.channels); ++c) {
      for (int y = box.y.begin; y < box.y.end; ++y) {
        const size_t offset = layout_.offset(c, box.x.begin, y) * item_bytes_;
        std::memcpy(to + offset, from + offset, bytes);
      }
    }
  }

  const Kernels& kernels_;
  std::span<const Blend> blends_;
  Layout layout_;
  ItemType type_;
  size_t item_bytes_;
  uint8_t* images_;
  Buffer<uint8_t> saved_;
};

}  // namespace

void mix_batch(const Kernels& kernels, std::span<const Blend> blends, Layout layout, ItemType type,
               std::span<uint8_t> images) {
  Mixer mixer(kernels, blends, layout, type, images.data());
  if (mixer.image_bytes() * blends.size() != images.size())
    throw std::invalid_argument("the blends do not fit the batch");
  std::vector<bool> seen(blends.size());
  std::vector<int> cycle;
  for (size_t first = 0; first < blends.size(); ++first) {
    cycle.clear();
    for (size_t i = first; !seen[i]; i = blends[i].partner) {
      seen[i] = true;
      cycle.push_back(static_cast<int>(i));
    }
    if (cycle.size() > 1) mixer.mix_cycle(cycle);
  }
}

}  // namespace stoker
