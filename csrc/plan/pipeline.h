#pragma once

#include <span>
#include <vector>

#include "pixels/blurrer.h"
#include "pixels/recolourer.h"
#include "pixels/resizer.h"
#include "pixels/warper.h"
#include "plan/chain_mixer.h"
#include "plan/steps.h"

namespace stoker {

// Carries out a list of steps on one image, making only the pixels that reach the result.
class Pipeline {
 public:
  Pipeline(const Kernels& kernels, StageClock& clock)
      : kernels_(kernels),
        clock_(clock),
        recolourer_(kernels),
        warper_(kernels),
        blurrer_(kernels),
        mixer_(kernels) {}

  // Works back from a window of the result to the window of the input that it depends on.
  // The steps must stay as they are until `run`.
  Box prepare(std::span<const Step> steps, Box window);

  // Reads that window from `source`. The result lives until the next call.
  Image run(RowReader& source);

 private:
  // The windows that a step takes and gives.
  struct Workspace {
    Box input;
    Box output;
    Resizer resizer;
  };

  Box input_window(const Step& step, Workspace& workspace);
  void run_step(const Step& step, Workspace& workspace);
  Image take_input();
  Image new_image(Size size);

  void apply(const steps::Crop&, const Step&, Workspace&);
  void apply(const steps::Resize&, const Step&, Workspace&);
  void apply(const steps::Flip&, const Step&, Workspace&);
  void apply(const Adjustment&, const Step&, Workspace&);
  void apply(const Warp&, const Step&, Workspace&);
  void apply(const steps::Fill&, const Step&, Workspace&);
  void apply(const steps::Sharpen&, const Step&, Workspace&);
  void apply(const steps::BoxBlur&, const Step&, Workspace&);
  void apply(const steps::GaussianBlur&, const Step&, Workspace&);
  void apply(const steps::BeginMix&, const Step&, Workspace&);
  void apply(const steps::EndChain&, const Step&, Workspace&);

  const Kernels& kernels_;
  StageClock& clock_;
  Recolourer recolourer_;
  Warper warper_;
  Blurrer blurrer_;
  ChainMixer mixer_;
  std::span<const Step> steps_;
  std::vector<Workspace> workspaces_;
  RowReader* source_ = nullptr;
  Size source_size_;
  Buffer<uint8_t> pixels_[2];  // used in turns
  int turn_ = 0;
  Image current_;  // no data while the pixels are still in the source
};

}  // namespace stoker
