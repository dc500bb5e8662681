#include "plan/pipeline.h"

#include <utility>

namespace stoker {

void Canvas::start(RowReader& source, Size size) {
  source_ = &source;
  source_size_ = size;
  current_ = {};
  has_pending_map_ = has_pending_mirror_ = false;
}

void Canvas::read_source() {
  if (!current_.data) source_->read(current_ = allocate(source_size_, source_->channels()));
  clock_.enter(kAugment);
}

void Canvas::apply_pending_map() {
  read_source();
  if (std::exchange(has_pending_map_, false)) kernels_.map_levels(pending_map_, current_);
}

Image Canvas::pixels() {
  apply_pending_map();
  if (std::exchange(has_pending_mirror_, false)) {
    const Image from = current_;
    kernels_.mirror(from, new_pixels(from.size));
  }
  return current_;
}

FinishedImage Canvas::finished() {
  constexpr int kShortLine = 64;  // Such lines are quicker to mirror in a pass of their own.
  if (current_.size.width <= kShortLine) return {pixels(), false};
  apply_pending_map();
  return {current_, has_pending_mirror_};
}

void Canvas::keep_window(Box window) {
  if (has_pending_mirror_) window.x = window.x.mirrored(current_.size.width);
  current_ = current_.window(window);
}

void Canvas::mirror() {
  read_source();
  has_pending_mirror_ = !has_pending_mirror_;
}

Image Canvas::rgb_pixels() {
  const Image image = pixels();
  if (image.channels != kRgb) copy_image(image.as_rgb(), current_ = allocate(image.size, kRgb));
  return current_;
}

RowReader& Canvas::rows() { return current_.data ? reader_ = ImageReader(pixels()) : *source_; }

void Canvas::map_levels(const LevelMap& map) {
  read_source();
  if (!std::exchange(has_pending_map_, true)) return void(pending_map_ = map);
  for (int c = 0; c < current_.channels; ++c) {
    for (uint8_t& level : pending_map_[c]) level = map[c][level];
  }
}

Box Pipeline::prepare(std::span<const Step> steps, Box window) {
  steps_ = steps;
  if (slots_.size() < steps.size()) slots_.resize(steps.size());
  for (size_t i = steps.size(); i-- > 0;) {
    StepState& state = slots_[i].state;
    state.kernels = &canvas_.kernels();
    state.input = steps[i].input;
    state.output = steps[i].output;
    state.output_window = window;
    const std::optional<Box> needed = steps[i].input_window(state);
    slots_[i].makes_whole_output = !needed;
    window = state.input_window = needed.value_or(Box::whole(state.input));
  }
  source_size_ = window.size();
  return window;
}

Canvas& Pipeline::run(RowReader& source) {
  canvas_.start(source, source_size_);
  for (size_t i = 0; i < steps_.size(); ++i) {
    steps_[i].apply(canvas_, slots_[i].state);
    if (slots_[i].makes_whole_output) canvas_.keep_window(slots_[i].state.output_window);
  }
  return canvas_;
}

Box PlanRunner::prepare(const Plan& plan, SampleKey key, Size image) {
  draw_plan(plan, key, image_size_ = image, drawn_, nullptr);
  for (size_t i = 0; i < drawn_.views.size(); ++i) {
    if (i == branches_.size()) branches_.push_back({Pipeline(kernels_, clock_), {}, {}});
    const StepList& view = drawn_.views[i];
    const Box input = branches_[i].input =
        branches_[i].pipeline.prepare(view.steps, Box::whole(view.size));
    shared_output_ = i == 0 ? input : shared_output_.hull(input);
  }
  return shared_.prepare(drawn_.shared.steps, shared_output_);
}

void PlanRunner::run(RowReader& source) {
  if (drawn_.views.size() == 1 && drawn_.shared.steps.empty())
    return void(branches_[0].result = branches_[0].pipeline.run(source).finished());
  const Image shared = shared_.run(source).pixels();
  for (size_t i = 0; i < drawn_.views.size(); ++i) {
    ImageReader reader(shared.window(branches_[i].input.within(shared_output_)));
    branches_[i].result = branches_[i].pipeline.run(reader).finished();
  }
}

void PlanRunner::write(size_t view, const OutputFormat& format, void* to) {
  kernels_.write_output(branches_[view].result, format, to);
  if (format.leaves_floats) return;
  for (const Patch& patch : drawn_.views[view].patches)
    write_patch(kernels_, patch, format, size(view), patch_line_, to);
}

OwnedImage PlanRunner::copy_out(size_t view, const OutputFormat& format) {
  OwnedImage image{size(view),
                   std::shared_ptr<uint8_t[]>(new uint8_t[format.image_bytes(size(view))])};
  write(view, format, image.data.get());
  return image;
}

}  // namespace stoker
