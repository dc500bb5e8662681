#pragma once

#include "plan/steps.h"

namespace stoker {

// AugMix: gathers the results of several chains of steps into one image.
class ChainMixer {
 public:
  explicit ChainMixer(const Kernels& kernels) : kernels_(kernels) {}

  void begin(steps::BeginMix step, Image image);

  // Takes a chain's result, and replaces it with the next chain's input, or at last with the mix.
  void end_chain(steps::EndChain step, Image image);

 private:
  void finish(Image image);

  const Kernels& kernels_;
  steps::BeginMix mix_{};
  Image original_;
  Image blended_;
  Buffer<uint8_t> original_pixels_;
  Buffer<uint8_t> blended_pixels_;
  Buffer<float> sums_;
};

}  // namespace stoker
