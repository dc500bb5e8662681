// Crops, pads, resizes and flips.

#include <cmath>

#include "draws/drawer.h"

namespace stoker {
namespace {

constexpr int kCropAttempts = 10;

// The largest centred box of an allowed shape.
Box fallback_box(Interval ratio, Size image) {
  const double actual = static_cast<double>(image.width) / image.height;
  Size size = image;
  if (actual < ratio.low) {
    size.height = round_to_int(image.width / ratio.low);
  } else if (actual > ratio.high) {
    size.width = round_to_int(image.height * ratio.high);
  }
  return Box::at((image.width - size.width) / 2, (image.height - size.height) / 2, size);
}

Box random_box(Interval scale, Interval ratios, Size image, Random& random) {
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area =
        static_cast<double>(image.width) * image.height * random.uniform(scale.low, scale.high);
    const double ratio = log_uniform(ratios, random);
    const Size size{round_to_int(std::sqrt(area * ratio)), round_to_int(std::sqrt(area / ratio))};
    if (size.width > 0 && size.width <= image.width && size.height > 0 &&
        size.height <= image.height) {
      const int top = random.below(image.height - size.height + 1);
      const int left = random.below(image.width - size.width + 1);
      return Box::at(left, top, size);
    }
  }
  return fallback_box(ratios, image);
}

int scaled_side(int side, int numerator, int denominator) {
  return round_to_int(std::floor(static_cast<double>(side) * numerator / denominator));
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

Size resized(const ops::ResizeKeepRatio& op, Size image, Random& random) {
  const double down = double(image.height) / op.size.height;
  const double across = double(image.width) / op.size.width;
  const double ratio =
      std::max(down, across) * op.longest + std::min(down, across) * (1 - op.longest);
  double scale = 1, aspect = 1;
  if (random.chance(op.scale_probability)) {
    scale = random.uniform(op.scale.low, op.scale.high);
    if (op.scales_area) scale = 1 / std::sqrt(scale);
  }
  if (random.chance(op.aspect_probability)) aspect = std::sqrt(log_uniform(op.aspect, random));
  return {round_to_int(image.width * (scale * aspect) / ratio),
          round_to_int(image.height * (scale / aspect) / ratio)};
}

Size in_patches(const ops::ResizeToSequence& op, Size image, double scale) {
  const auto side = [&](int pixels, int patch) {
    const double scaled =
        op.whole_patches ? patch * std::ceil(pixels * scale / patch) : pixels * scale;
    return std::max(round_to_int(std::floor(scaled)), patch);
  };
  return {side(image.width, op.patch.width), side(image.height, op.patch.height)};
}

// The bounds and the precision of this search are timm's, since they show in the result.
Size resized(const ops::ResizeToSequence& op, Size image) {
  double low = 1e-5 / 10, high = 100;
  while (high - low >= 1e-5) {
    const double middle = (low + high) / 2;
    const Size size = in_patches(op, image, middle);
    const int64_t patches = int64_t{size.width / op.patch.width} * (size.height / op.patch.height);
    (patches <= op.max_patches ? low : high) = middle;
  }
  return in_patches(op, image, std::min(low, op.max_ratio.value_or(low)));
}

// Too small an image is padded, with the odd pixel after it.
int centred(int outer, int inner) {
  return inner > outer ? -((inner - outer) / 2) : round_to_int((outer - inner) / 2.0);
}

Note::Fields resize_fields(Size size, Filter filter) {
  return {{"size", Note::List{size.height, size.width}}, {"interpolation", filter_name(filter)}};
}

}  // namespace

void Drawer::crop(Box box, Border border) {
  if (moves_) moves_->push_back({Move::kCrop, outermost_op_, size(), box, box, border.mode});
  if (box != Box::whole(size())) add(steps::Crop{box, border}, box.size());
}

// Negative margins cut, and do so before anything is mirrored.
void Drawer::pad(ops::Margins margins, Border border) {
  const auto [left, top, right, bottom] = margins;
  Box box{{-left, size().width + right}, {-top, size().height + bottom}};
  if (border.mode != Padding::kConstant) {
    const Box kept = box.intersection(Box::whole(size()));
    crop(kept);
    box = box.within(kept);
  }
  crop(box, border);
}

void Drawer::resize(Size to, Filter filter, Resampling resampling) {
  if (to == size()) return;
  move(Move::kResize, Box::whole(to));
  if (moves_) moves_->back().warp.filter = filter;
  add(steps::Resize{filter, resampling}, to);
}

void Drawer::require_room(Size crop) const {
  if (crop.width <= size().width && crop.height <= size().height) return;
  refuse("a crop of " + std::to_string(crop.width) + " x " + std::to_string(crop.height) +
         " does not fit in");
}

void Drawer::draw(const ops::RandomResizedCrop& op) {
  Random random = next_random();
  const Box box = random_box(op.scale, op.ratio, size(), random);
  const Filter filter = choice(op.filters, random);
  if (trace_) {
    Note::Fields fields = Note::box(box);
    if (op.filters.size() > 1) fields.emplace_back("interpolation", filter_name(filter));
    note("RandomResizedCrop", fields);
  }
  crop(box);
  resize(op.size, filter, op.resampling);
}

void Drawer::draw(const ops::Resize& op) { resize(op.size, op.filter, op.resampling); }

void Drawer::draw(const ops::ResizeShorterSide& op) {
  resize(resized(op, size()), op.filter, op.resampling);
}

void Drawer::draw(const ops::ResizeKeepRatio& op) {
  const bool drawn = op.scale_probability > 0 || op.aspect_probability > 0 || op.filters.size() > 1;
  Random random = drawn ? next_random() : Random(0);
  const Size to = resized(op, size(), random);
  const Filter filter = choice(op.filters, random);
  if (trace_ && drawn) note("Resize", resize_fields(to, filter));
  resize(to, filter, op.resampling);
}

void Drawer::draw(const ops::ResizeToSequence& op) {
  const bool drawn = op.crop_scale || op.filters.size() > 1;
  Random random = drawn ? next_random() : Random(0);
  if (op.crop_scale && op.crop_ratio) {
    const double aspect = double(size().width) / size().height;
    const Interval ratio{aspect * op.crop_ratio->low, aspect * op.crop_ratio->high};
    const Box box = random_box(*op.crop_scale, ratio, size(), random);
    if (trace_) note("Crop", Note::box(box));
    crop(box);
  }
  const Size to = resized(op, size());
  const Filter filter = choice(op.filters, random);
  if (trace_ && drawn) note("Resize", resize_fields(to, filter));
  resize(to, filter, op.resampling);
}

void Drawer::draw(const ops::CenterCrop& op) {
  const int left = centred(size().width, op.size.width),
            top = centred(size().height, op.size.height);
  // Where it pads, torchvision rounds otherwise for boxes than for pixels.
  const Box for_boxes = Box::at(round_to_int((size().width - op.size.width) / 2.0),
                                round_to_int((size().height - op.size.height) / 2.0), op.size);
  crop(Box::at(left, top, op.size), op.border);
  if (moves_) moves_->back().output = for_boxes;
}

void Drawer::draw(const ops::CornerCrop& op) {
  require_room(op.size);
  crop(Box::at(op.right ? size().width - op.size.width : 0,
               op.bottom ? size().height - op.size.height : 0, op.size));
}

void Drawer::draw(const ops::Pad& op) { pad(op.margins, op.border); }

void Drawer::draw(const ops::RandomCrop& op) {
  // v1 pads what it has already padded, and v2 pads once. Mirrored borders show the difference.
  if (op.library == ops::Library::kV1) pad(op.margins, op.border);
  ops::Margins rest = op.library == ops::Library::kV1 ? ops::Margins{} : op.margins;
  if (op.pad_if_needed) {
    const int across = std::max(0, op.size.width - (size().width + rest.left + rest.right));
    const int down = std::max(0, op.size.height - (size().height + rest.top + rest.bottom));
    rest = {rest.left + across, rest.top + down, rest.right + across, rest.bottom + down};
  }
  // Where there is nothing to pad or to crop, v2 leaves boxes unclamped.
  if (rest.left || rest.top || rest.right || rest.bottom) pad(rest, op.border);
  require_room(op.size);
  Random random = next_random();
  const int top = random.below(size().height - op.size.height + 1);
  const int left = random.below(size().width - op.size.width + 1);
  if (trace_) note("RandomCrop", {{"top", top}, {"left", left}});
  if (op.size != size()) crop(Box::at(left, top, op.size));
}

void Drawer::draw(const ops::RandomCropOrPad& op) {
  Random random = next_random();
  const auto offset = [&](int spare) {
    return (spare < 0 ? -1 : 1) * random.below(std::abs(spare) + 1);
  };
  const int top = offset(size().height - op.size.height);
  const int left = offset(size().width - op.size.width);
  if (trace_) note("RandomCropOrPad", {{"top", top}, {"left", left}});
  crop(Box::at(left, top, op.size), op.border);
}

void Drawer::draw(const ops::Flip& op) {
  const bool applied = !op.probability || next_random().chance(*op.probability);
  if (trace_ && op.probability)
    note(op.horizontal ? "RandomHorizontalFlip" : "RandomVerticalFlip", {{"applied", applied}});
  if (!applied) return;
  move(op.horizontal ? Move::kMirror : Move::kUpsideDown, Box::whole(size()));
  add(steps::Flip{op.horizontal});
}

}  // namespace stoker
