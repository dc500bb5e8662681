#pragma once

#include <vector>

#include "base/fields.h"
#include "base/geometry.h"
#include "simd/portability.h"

namespace stoker {

enum class Filter { kNearest, kBilinear, kBicubic, kBox, kHamming, kLanczos };
STOKER_ENUM_NAMES(Filter, "nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")

// Whose resize is reproduced. Pillow's releases share their weights and differ in which axis they
// resize first. torch has weights of its own for uint8 tensors, and only the first three filters.
enum class Resampling { kPillow10, kPillow12_2, kPillow13, kTorch, kTorchNoAntialias };
STOKER_ENUM_NAMES(Resampling, "pillow-10", "pillow-12.2", "pillow-13", "torch",
                  "torch-no-antialias")

// One axis of a resize. A stretch of the `from` input pixels, usually all of them, becomes `to`.
struct ResizeAxis {
  int from, to;
  double start, length;  // The stretch. A filter also takes in the pixels beside it.

  static ResizeAxis whole(int from, int to) { return {from, to, 0, double(from)}; }
  double scale() const { return length / to; }
  bool changes() const { return from != to || start != 0 || length != from; }
};

constexpr int kWeightBits = 22;  // fractional bits of a weight

// Two neighbouring weights. Pillow's have 22 fractional bits, too many for a word, so each is split
// as high * 2^16 + low. The high parts fit bytes, of which x86 multiplies twice as many at once.
struct TapPair {
  WordWeights low;
  ByteWeights high;
};

// The weights of a resize along one axis, for a window of its output.
class Taps {
 public:
  struct Output {
    int first;  // input, counted from the start of the whole axis
    int pairs;  // an odd number of taps is padded with a zero weight
  };

  Range inputs;  // all that the outputs depend on
  std::vector<Output> outputs;
  std::vector<TapPair> pairs;  // of each output in turn

  std::vector<double> scratch;
};

}  // namespace stoker
