#pragma once

#include "base/digest.h"
#include "base/random.h"
#include "simd/kernels.h"

namespace stoker {

// Binds a seek index to its JPEG, and is stored in front of it. Packed datasets keep theirs for
// ever, so a change to the checkpoints or their spacing has to change the seal too.
inline Digest seal(const Kernels& kernels, Digest jpeg, Bytes index) {
  const Digest own = kernels.digest(index);
  return {make_key({jpeg.low, own.low}), make_key({jpeg.high, own.high})};
}

}  // namespace stoker
