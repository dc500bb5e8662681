#pragma once

#include "base/counters.h"
#include "jpeg/bands.h"
#include "jpeg/plane.h"
#include "pixels/image.h"

namespace stoker::jpeg {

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
