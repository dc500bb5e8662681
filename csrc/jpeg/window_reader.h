#pragma once

#include <algorithm>
#include <vector>

#include "base/counters.h"
#include "jpeg/bands.h"
#include "pixels/image.h"

namespace stoker::jpeg {

// The samples of one component under a window. It holds the current band and the row of MCUs above
// it, which upsampling may still need.
class Plane {
 public:
  // Returns the samples of `component` that the pixels in `window` depend on.
  static Box samples_under(const Header& header, int component, Box window);

  void open(const Header& header, int component, Box window, const Bands& bands);

  // Runs the inverse DCT on the band just decoded. Throws Declined at absurd coefficients.
  void add_band(const Kernels& kernels, const Bands& bands, Range mcu_rows);

  // Returns sample (x, y) of the component; rows beyond its top and bottom repeat the edge.
  uint8_t* at(int x, int y) const {
    const int ring_row = std::clamp(y, 0, size_.height - 1) & (ring_rows_ - 1);
    return samples_.data() + ring_row * stride_ + (x - blocks_.x.begin * kBlockSide);
  }

 private:
  void extend_edges(Range rows) const;
  void queue_block_row(const int16_t* blocks, uint8_t* pixels);

  const Component* component_ = nullptr;
  Size size_;
  bool upsampled_across_ = false;
  Box blocks_;
  int ring_rows_ = 0;
  ptrdiff_t stride_ = 0;
  Buffer<uint8_t> samples_;
  std::vector<int> left_offsets_, right_offsets_;  // of each pair in a row of coefficients
  Buffer<const int16_t*> left_, right_;
  Buffer<uint8_t*> pixels_;
  size_t queued_ = 0;
};

// Gives the rows of a window of a JPEG, decoding only the blocks under it.
class WindowReader final : public RowReader {
 public:
  WindowReader(const Kernels& kernels, StageClock& clock) : kernels_(kernels), clock_(clock) {}

  // `window` must be inside the picture and not empty.
  void open(Bands& bands, Box window);

  int channels() const override { return header_->component_count; }

  // This may throw Declined.
  void read(Image rows) override;

 private:
  void decode_through(int y);
  void convert_row(int y, Image row);
  const uint8_t* chroma_row(int component, int y);

  const Kernels& kernels_;
  StageClock& clock_;
  const Header* header_ = nullptr;
  Box window_;
  bool upsample_across_ = false;
  bool upsample_down_ = false;
  int next_row_ = 0;
  int next_mcu_row_ = 0;
  Bands* bands_ = nullptr;
  Plane planes_[kMaxComponents];
  Buffer<uint8_t> upsampled_[kMaxComponents - 1];
};

}  // namespace stoker::jpeg
