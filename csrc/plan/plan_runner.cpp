#include "plan/plan_runner.h"

#include "pixels/readers.h"

namespace stoker {

Box PlanRunner::prepare(const Plan& plan, SampleKey key, Size image) {
  draw_routes(plan, key, image_size_ = image, routes_, nullptr);
  for (size_t i = 0; i < routes_.views.size(); ++i) {
    if (i == branches_.size()) branches_.push_back({Pipeline(kernels_, clock_), {}, {}});
    const Route& route = routes_.views[i];
    const Box input = branches_[i].input =
        branches_[i].pipeline.prepare(route.steps, Box::whole(route.size));
    shared_output_ = i == 0 ? input : shared_output_.hull(input);
  }
  return shared_.prepare(routes_.shared.steps, shared_output_);
}

void PlanRunner::run(RowReader& source) {
  if (routes_.views.size() == 1 && routes_.shared.steps.empty())
    return void(branches_[0].result = branches_[0].pipeline.run(source));
  const Image shared = shared_.run(source);
  for (size_t i = 0; i < routes_.views.size(); ++i) {
    ImageReader reader(shared.window(branches_[i].input.within(shared_output_)));
    branches_[i].result = branches_[i].pipeline.run(reader);
  }
}

void PlanRunner::run(const Plan& plan, SampleKey key, const PixelView& pixels) {
  PixelReader reader(kernels_, pixels, prepare(plan, key, pixels.size));
  run(reader);
}

void PlanRunner::write(size_t view, const OutputFormat& format, void* to) {
  kernels_.write_output(branches_[view].result, format, to);
  if (format.leaves_floats) return;
  for (const Patch& patch : routes_.views[view].patches)
    write_patch(kernels_, patch, format, size(view), patch_line_, to);
}

}  // namespace stoker
