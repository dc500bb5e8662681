#include "plan/steps.h"

#include <cmath>
#include <stdexcept>
#include <string>

#include "base/random.h"

namespace stoker {
namespace {

constexpr int kCropAttempts = 10;
constexpr double kMaxSide = 1 << 28;

// Python's round(): halves go to the even neighbour.
int round_to_int(double value) {
  return static_cast<int>(std::nearbyint(std::min(value, kMaxSide)));
}

// low * (high / low)^u for a uniform u, as a product of repeated square roots. Those are correctly
// rounded everywhere, while exp and log differ between libraries and even between CPUs.
double log_uniform(double low, double high, Random& random) {
  double value = low, root = high / low;
  uint64_t bits = random.bits();
  for (int i = 0; i < 24; ++i, bits >>= 1) {
    root = std::sqrt(root);
    value *= bits & 1 ? root : 1;
  }
  return value;
}

Box box_at(int left, int top, Size size) {
  return {{left, left + size.width}, {top, top + size.height}};
}

// The largest centred box of an allowed shape.
Box fallback_box(const ops::RandomResizedCrop& op, Size image) {
  const double ratio = static_cast<double>(image.width) / image.height;
  Size size = image;
  if (ratio < op.min_ratio) {
    size.height = round_to_int(image.width / op.min_ratio);
  } else if (ratio > op.max_ratio) {
    size.width = round_to_int(image.height * op.max_ratio);
  }
  return box_at((image.width - size.width) / 2, (image.height - size.height) / 2, size);
}

Box random_box(const ops::RandomResizedCrop& op, Size image, Random random) {
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = static_cast<double>(image.width) * image.height *
                        random.uniform(op.min_scale, op.max_scale);
    const double ratio = log_uniform(op.min_ratio, op.max_ratio, random);
    const Size size{round_to_int(std::sqrt(area * ratio)), round_to_int(std::sqrt(area / ratio))};
    if (size.width > 0 && size.width <= image.width && size.height > 0 &&
        size.height <= image.height) {
      const int top = random.below(image.height - size.height + 1);
      const int left = random.below(image.width - size.width + 1);
      return box_at(left, top, size);
    }
  }
  return fallback_box(op, image);
}

int scaled_side(int side, int numerator, int denominator) {
  const double scaled = static_cast<double>(side) * numerator / denominator;
  if (scaled > kMaxSide) throw std::invalid_argument("the resized image would be too large");
  return static_cast<int>(scaled);
}

Size resized(const ops::ResizeShorterSide& op, Size image) {
  int shorter = std::min(image.width, image.height), longer = std::max(image.width, image.height);
  if (op.side) {
    longer = scaled_side(*op.side, longer, shorter);
    shorter = *op.side;
  }
  if (op.max_side && (!op.side || longer > *op.max_side)) {
    shorter = scaled_side(*op.max_side, shorter, longer);
    longer = *op.max_side;
  }
  return image.width <= image.height ? Size{shorter, longer} : Size{longer, shorter};
}

// Too small an image is padded, with the odd pixel after it.
int centred(int outer, int inner) {
  return inner > outer ? -((inner - outer) / 2) : round_to_int((outer - inner) / 2.0);
}

class Drawer {
 public:
  Drawer(SampleKey key, Size image, std::vector<Step>& steps)
      : key_(key), size_(image), steps_(steps) {}

  void draw(std::span<const ops::Op> ops) {
    for (op_ = 0; op_ < ops.size(); ++op_) std::visit(*this, ops[op_]);
  }

  void operator()(const ops::RandomResizedCrop& op) {
    crop(random_box(op, size_, next_random()));
    resize(op.size, op.filter);
  }

  void operator()(const ops::Resize& op) { resize(op.size, op.filter); }

  void operator()(const ops::ResizeShorterSide& op) { resize(resized(op, size_), op.filter); }

  void operator()(const ops::CenterCrop& op) {
    crop(box_at(centred(size_.width, op.size.width), centred(size_.height, op.size.height),
                op.size));
  }

  void operator()(const ops::RandomFlip& op) {
    if (next_random().uniform() < op.probability) add(steps::Flip{op.horizontal}, size_);
  }

 private:
  // Only random ops are counted, so adding a fixed one leaves the draws of the others alone.
  Random next_random() {
    return Random(make_key({kDrawing, key_.seed, key_.epoch, key_.position, random_ops_++}));
  }

  void crop(Box box) { add(steps::Crop{box}, box.size()); }

  void resize(Size size, Filter filter) {
    if (size != size_) add(steps::Resize{size, filter}, size);
  }

  void add(decltype(Step::action) action, Size output) {
    if (output.width <= 0 || output.height <= 0) {
      throw std::invalid_argument("the transform leaves no pixels of an image of " +
                                  std::to_string(size_.width) + " x " +
                                  std::to_string(size_.height));
    }
    steps_.push_back({action, op_, size_, output});
    size_ = output;
  }

  SampleKey key_;
  Size size_;
  std::vector<Step>& steps_;
  size_t op_ = 0;
  uint64_t random_ops_ = 0;
};

}  // namespace

void draw_steps(std::span<const ops::Op> ops, SampleKey key, Size image, std::vector<Step>& steps) {
  steps.clear();
  Drawer(key, image, steps).draw(ops);
}

}  // namespace stoker
