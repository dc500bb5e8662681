#pragma once

#include <vector>

#include "draws/draws.h"
#include "plan/pipeline.h"

namespace stoker {

// Makes all the views of one sample from a single reading of its image.
class PlanRunner {
 public:
  PlanRunner(const Kernels& kernels, StageClock& clock)
      : kernels_(kernels), clock_(clock), shared_(kernels, clock) {}

  // Makes the draws, and returns the window of the image that the views depend on.
  Box prepare(const Plan& plan, SampleKey key, Size image);
  void run(RowReader& source);

  // Both at once.
  void run(const Plan& plan, SampleKey key, const PixelView& pixels);

  // The results, which last until the next sample.
  Size image_size() const { return image_size_; }
  Size size(size_t view) const { return routes_.views[view].size; }
  void write(size_t view, const OutputFormat& format, void* to);

 private:
  struct Branch {
    Pipeline pipeline;
    Box input;
    Image result;
  };

  const Kernels& kernels_;
  StageClock& clock_;
  Size image_size_;
  Routes routes_;
  Pipeline shared_;
  Box shared_output_;
  std::vector<Branch> branches_;
  Buffer<float> patch_line_;
};

}  // namespace stoker
