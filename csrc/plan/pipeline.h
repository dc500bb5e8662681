#pragma once

#include <span>
#include <vector>

#include "plan/step_builder.h"

namespace stoker {

// Runs a list of steps on one image, making only the pixels that reach the result.
class Pipeline {
 public:
  Pipeline(const Kernels& kernels, StageClock& clock) : canvas_(kernels, clock) {}

  // Works back from a window of the result to the window of the input that it depends on.
  // The steps must stay as they are until `run`.
  Box prepare(std::span<const Step> steps, Box window);

  // Reads that window from `source`. The result lives until the next call.
  Canvas& run(RowReader& source);

 private:
  struct Slot {
    StepState state;
    bool makes_whole_output;
  };

  Canvas canvas_;
  std::span<const Step> steps_;
  std::vector<Slot> slots_;
  Size source_size_;
};

// Makes all the views of one sample from a single reading of its image.
class PlanRunner {
 public:
  PlanRunner(const Kernels& kernels, StageClock& clock)
      : kernels_(kernels), clock_(clock), shared_(kernels, clock) {}

  // Makes the draws, and returns the window of the image that the views depend on.
  Box prepare(const Plan& plan, SampleKey key, Size image);
  // Reads that window from `source`, and makes the views.
  void run(RowReader& source);

  // These give the results, which last until the next sample.
  Size image_size() const { return image_size_; }
  Size size(size_t view) const { return drawn_.views[view].size; }
  void write(size_t view, const OutputFormat& format, void* to);
  OwnedImage copy_out(size_t view, const OutputFormat& format);

 private:
  struct Branch {
    Pipeline pipeline;
    Box input;
    FinishedImage result;
  };

  const Kernels& kernels_;
  StageClock& clock_;
  Size image_size_;
  DrawnPlan drawn_;
  Pipeline shared_;
  Box shared_output_;
  std::vector<Branch> branches_;
  Buffer<float> patch_line_;
};

}  // namespace stoker
