#pragma once

#include <cstring>

#include "pixels/image.h"
#include "simd/kernels.h"

namespace stoker {

class ImageReader final : public RowReader {
 public:
  explicit ImageReader(Image image) : image_(image) {}

  void read(Image rows) override {
    for (int y = 0; y < rows.size.height; ++y, ++next_) {
      for (int c = 0; c < kChannels; ++c)
        std::memcpy(rows.line(y, c), image_.line(next_, c), rows.size.width);
    }
  }

 private:
  Image image_;
  int next_ = 0;
};

// Reads a window of packed RGB, as Pillow gives it.
class PackedReader final : public RowReader {
 public:
  PackedReader(const Kernels& kernels, const uint8_t* rgb, int width, Box window)
      : kernels_(kernels),
        stride_(size_t(width) * kChannels),
        corner_(rgb + window.y.begin * stride_ + size_t(window.x.begin) * kChannels) {}

  void read(Image rows) override {
    for (int y = 0; y < rows.size.height; ++y, ++next_)
      kernels_.split_channels(corner_ + next_ * stride_, rows.rows(y, 1));
  }

 private:
  const Kernels& kernels_;
  size_t stride_;
  const uint8_t* corner_;
  int next_ = 0;
};

}  // namespace stoker
