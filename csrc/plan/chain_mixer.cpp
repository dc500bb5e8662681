#include "plan/chain_mixer.h"

namespace stoker {

using ops::Blending;

void ChainMixer::begin(steps::BeginMix step, Image image) {
  mix_ = step;
  copy_image(image, original_ = allocate_image(original_pixels_, image.size));
  if (mix_.blending == Blending::kTimmBlended)
    return copy_image(image, blended_ = allocate_image(blended_pixels_, image.size));
  const size_t count = size_t(image.size.width) * image.size.height * kChannels;
  std::fill_n(sums_.reserve(count), count, 0.f);
  if (mix_.blending == Blending::kTorchvision)
    kernels_.add_weighted(image, 1 - mix_.share, sums_.data());
}

void ChainMixer::end_chain(steps::EndChain step, Image image) {
  if (mix_.blending == Blending::kTimmBlended) {
    kernels_.blend(image, step.weight, blended_);
  } else {
    const float scale = mix_.blending == Blending::kTorchvision ? mix_.share : 1;
    kernels_.add_weighted(image, step.weight * scale, sums_.data());
  }
  step.last ? finish(image) : copy_image(original_, image);
}

void ChainMixer::finish(Image image) {
  if (mix_.blending == Blending::kTimmBlended) return copy_image(blended_, image);
  kernels_.truncate_sums(sums_.data(), image);
  if (mix_.blending == Blending::kTorchvision) return;
  kernels_.blend(image, mix_.share, original_);
  copy_image(original_, image);
}

}  // namespace stoker
