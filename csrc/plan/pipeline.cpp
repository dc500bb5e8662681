#include "plan/pipeline.h"

#include <cstring>

#include "pixels/readers.h"

namespace stoker {
namespace {

// Never empty: a window wholly in the padding still asks for one pixel, and does not use it.
Range clipped(Range range, int side) {
  const int begin = std::clamp(range.begin, 0, side - 1);
  return {begin, std::clamp(range.end, begin + 1, side)};
}

Range mirrored(Range range, int side) { return {side - range.end, side - range.begin}; }

// Where a window of a crop's output lies in its input.
Box placed(Box window, const steps::Crop& crop) {
  return {window.x.shifted(crop.box.x.begin), window.y.shifted(crop.box.y.begin)};
}

}  // namespace

Box Pipeline::prepare(const Plan& plan, SampleKey key, Size image) {
  draw_steps(plan.ops, key, image, steps_);
  if (workspaces_.size() < steps_.size()) workspaces_.resize(steps_.size());
  Box window = Box::whole(steps_.empty() ? image : steps_.back().output);
  for (size_t i = steps_.size(); i-- > 0;) {
    workspaces_[i].output = window;
    window = workspaces_[i].input = input_window(steps_[i], workspaces_[i]);
  }
  source_size_ = window.size();
  return window;
}

Box Pipeline::input_window(const Step& step, Workspace& workspace) {
  const Box window = workspace.output;
  if (const auto* crop = std::get_if<steps::Crop>(&step.action)) {
    const Box box = placed(window, *crop);
    return {clipped(box.x, step.input.width), clipped(box.y, step.input.height)};
  }
  if (const auto* resize = std::get_if<steps::Resize>(&step.action)) {
    return workspace.resizer.prepare(kernels_, step.input, step.output, resize->filter, window);
  }
  if (std::get<steps::Flip>(step.action).horizontal)
    return {mirrored(window.x, step.input.width), window.y};
  return {window.x, mirrored(window.y, step.input.height)};
}

Image Pipeline::run(RowReader& source) {
  current_ = {};
  for (size_t i = 0; i < steps_.size(); ++i) {
    Workspace& workspace = workspaces_[i];
    if (const auto* crop = std::get_if<steps::Crop>(&steps_[i].action)) {
      // Only the window was asked for, so a crop has nothing left to do unless it pads.
      const Box box = placed(workspace.output, *crop);
      if (box != workspace.input) current_ = pad(whole(source), box, workspace);
    } else if (const auto* flipped = std::get_if<steps::Flip>(&steps_[i].action)) {
      current_ = flip(whole(source), flipped->horizontal, workspace);
    } else {
      ImageReader reader(current_);
      current_ = workspace.resizer.run(current_.data ? reader : source, clock_);
    }
  }
  return whole(source);
}

Image Pipeline::whole(RowReader& source) {
  if (!current_.data) {
    current_ = allocate_image(source_pixels_, source_size_);
    source.read(current_);
  }
  return current_;
}

Image Pipeline::flip(Image image, bool horizontal, Workspace& workspace) {
  if (!horizontal) return image.upside_down();
  clock_.enter(kOutput);
  const Image to = allocate_image(workspace.pixels, image.size);
  kernels_.mirror(image, to);
  return to;
}

// `image` is workspace.input, and the result is `box`, both in the coordinates of the crop's input.
Image Pipeline::pad(Image image, Box box, Workspace& workspace) {
  const Image to = allocate_image(workspace.pixels, box.size());
  std::memset(to.data, 0, to.size.height * to.row_stride);
  const Range x = box.x.intersection(workspace.input.x),
              rows = box.y.intersection(workspace.input.y);
  if (x.size() == 0) return to;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int c = 0; c < kChannels; ++c) {
      std::memcpy(to.line(y - box.y.begin, c) + (x.begin - box.x.begin),
                  image.line(y - workspace.input.y.begin, c) + (x.begin - workspace.input.x.begin),
                  x.size());
    }
  }
  return to;
}

}  // namespace stoker
