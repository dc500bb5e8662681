#pragma once

#include <vector>

#include "pixels/resizer.h"
#include "plan/steps.h"

namespace stoker {

// Carries out a plan on one image, making only the pixels that reach the result.
class Pipeline {
 public:
  Pipeline(const Kernels& kernels, StageClock& clock) : kernels_(kernels), clock_(clock) {}

  // Makes the draws and works back from the result to the window of the image that it depends on.
  Box prepare(const Plan& plan, SampleKey key, Size image);

  // Reads that window from `source`. The result lives until the next call.
  Image run(RowReader& source);

 private:
  // The memory of one step, and the windows that it takes and gives.
  struct Workspace {
    Box input;
    Box output;
    Resizer resizer;
    Buffer<uint8_t> pixels;
  };

  Box input_window(const Step& step, Workspace& workspace);
  Image whole(RowReader& source);
  Image flip(Image image, bool horizontal, Workspace& workspace);
  Image pad(Image image, Box box, Workspace& workspace);

  const Kernels& kernels_;
  StageClock& clock_;
  std::vector<Step> steps_;
  std::vector<Workspace> workspaces_;
  Size source_size_;
  Buffer<uint8_t> source_pixels_;
  Image current_;  // no data while the pixels are still in the source
};

}  // namespace stoker
