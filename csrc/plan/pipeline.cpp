#include "plan/pipeline.h"

#include <cstring>

#include "pixels/readers.h"

namespace stoker {
namespace {

// Where a window of a crop's output lies in its input.
Box placed(Box window, const steps::Crop& crop) {
  return window.shifted(crop.box.x.begin, crop.box.y.begin);
}

// Any other step has to be given its whole input, and makes its whole output.
bool works_on_windows(const Step::Action& action) {
  if (const auto* adjustment = std::get_if<Adjustment>(&action))
    return !adjustment->depends_on_all_pixels();
  return std::holds_alternative<steps::Crop>(action) ||
         std::holds_alternative<steps::Resize>(action) ||
         std::holds_alternative<steps::Flip>(action) || std::holds_alternative<steps::Fill>(action);
}

}  // namespace

Box Pipeline::prepare(std::span<const Step> steps, Box window) {
  steps_ = steps;
  if (workspaces_.size() < steps.size()) workspaces_.resize(steps.size());
  for (size_t i = steps.size(); i-- > 0;) {
    workspaces_[i].output = window;
    window = workspaces_[i].input = input_window(steps[i], workspaces_[i]);
  }
  source_size_ = window.size();
  return window;
}

Box Pipeline::input_window(const Step& step, Workspace& workspace) {
  const Box window = workspace.output;
  const auto [width, height] = step.input;
  if (!works_on_windows(step.action)) return Box::whole(step.input);
  if (const auto* crop = std::get_if<steps::Crop>(&step.action)) {
    const Box box = placed(window, *crop);
    return {crop->border.sources(box.x, width), crop->border.sources(box.y, height)};
  }
  if (const auto* resize = std::get_if<steps::Resize>(&step.action))
    return workspace.resizer.prepare(kernels_, step.input, step.output, resize->filter,
                                     resize->resampling, window);
  if (const auto* flip = std::get_if<steps::Flip>(&step.action)) {
    if (flip->horizontal) return {window.x.mirrored(width), window.y};
    return {window.x, window.y.mirrored(height)};
  }
  return window;
}

Image Pipeline::run(RowReader& source) {
  source_ = &source;
  current_ = {};
  recolourer_.reset();
  for (size_t i = 0; i < steps_.size(); ++i) run_step(steps_[i], workspaces_[i]);
  return take_input();
}

void Pipeline::run_step(const Step& step, Workspace& workspace) {
  std::visit([&](const auto& action) { apply(action, step, workspace); }, step.action);
  if (!works_on_windows(step.action)) current_ = current_.window(workspace.output);
}

// The current pixels, read from the source or brought up to date if need be.
Image Pipeline::take_input() {
  if (!current_.data) source_->read(current_ = new_image(source_size_));
  clock_.enter(kAugment);
  recolourer_.finish(current_);
  return current_;
}

// Never in the memory of the current image.
Image Pipeline::new_image(Size size) { return allocate_image(pixels_[turn_ ^= 1], size); }

void Pipeline::apply(const steps::Crop& crop, const Step& step, Workspace& workspace) {
  // Only the window was asked for, so a crop has nothing left to do unless it pads.
  const Box box = placed(workspace.output, crop);
  if (box == workspace.input) return;
  const Image from = take_input();
  current_ = new_image(box.size());
  kernels_.crop_padded(from, {step.input, workspace.input, box, crop.border}, current_);
}

void Pipeline::apply(const steps::Resize&, const Step&, Workspace& workspace) {
  if (!current_.data) return void(current_ = workspace.resizer.run(*source_, clock_));
  ImageReader reader(take_input());
  current_ = workspace.resizer.run(reader, clock_);
}

void Pipeline::apply(const steps::Flip& flip, const Step&, Workspace&) {
  const Image from = take_input();
  current_ = new_image(from.size);
  flip.horizontal ? kernels_.mirror(from, current_) : copy_image(from.upside_down(), current_);
}

void Pipeline::apply(const Adjustment& adjustment, const Step&, Workspace&) {
  if (!current_.data) take_input();
  clock_.enter(kAugment);
  recolourer_.apply(adjustment, current_);
}

void Pipeline::apply(const Warp& warp, const Step& step, Workspace&) {
  const Image from = take_input();
  warper_.run(from, warp, current_ = new_image(step.output));
}

void Pipeline::apply(const steps::Fill& fill, const Step&, Workspace& workspace) {
  const Image image = take_input();
  const Box box = fill.box.intersection(workspace.output).within(workspace.output);
  for (int y = box.y.begin; y < box.y.end && box.x.size() > 0; ++y) {
    for (int c = 0; c < kChannels; ++c)
      std::memset(image.line(y, c) + box.x.begin, fill.colour[c], box.x.size());
  }
}

void Pipeline::apply(const steps::Sharpen& sharpen, const Step& step, Workspace&) {
  const Image from = take_input();
  kernels_.sharpen(from, sharpen.factor, sharpen.arithmetic, current_ = new_image(step.output));
}

void Pipeline::apply(const steps::BoxBlur& blur, const Step&, Workspace&) {
  const Image image = take_input();
  blurrer_.blur_with_boxes(image, blur.sigma, image);
}

void Pipeline::apply(const steps::GaussianBlur& blur, const Step&, Workspace&) {
  const Image image = take_input();
  blurrer_.blur_with_kernel(image, blur.kernel, blur.sigma, image);
}

void Pipeline::apply(const steps::BeginMix& begin, const Step&, Workspace&) {
  mixer_.begin(begin, take_input());
}

void Pipeline::apply(const steps::EndChain& end, const Step&, Workspace&) {
  mixer_.end_chain(end, take_input());
}

}  // namespace stoker
