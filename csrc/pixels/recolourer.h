#pragma once

#include "pixels/adjustment.h"
#include "simd/kernels.h"

namespace stoker {

// Adjusts an image in place. Neighbouring adjustments that only map levels become one pass.
class Recolourer {
 public:
  explicit Recolourer(const Kernels& kernels) : kernels_(kernels) {}

  // The pixels may lag behind until `finish`.
  void apply(const Adjustment& adjustment, Image image);
  void finish(Image image);

  // Forgets what was left unfinished by an error.
  void reset() { has_pending_ = false; }

 private:
  LevelMap level_map(const Adjustment& adjustment, Image image) const;
  void mix_channels(const Adjustment& adjustment, Image image) const;

  const Kernels& kernels_;
  LevelMap pending_;
  bool has_pending_ = false;
};

}  // namespace stoker
