#include "pixels/mixer.h"

#include <cstring>

namespace stoker {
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
