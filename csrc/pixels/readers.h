#pragma once

#include "pixels/image.h"
#include "simd/kernels.h"

namespace stoker {

// Reads an image that is already in the core's layout.
class ImageReader final : public RowReader {
 public:
  explicit ImageReader(Image image = {}) : image_(image) {}

  int channels() const override { return image_.channels; }

  void read(Image rows) override {
    copy_image(image_.rows(next_, rows.size.height), rows);
    next_ += rows.size.height;
  }

 private:
  Image image_;
  int next_ = 0;
};

// Reads a window of pixels that belong to someone else.
class PixelReader final : public RowReader {
 public:
  PixelReader(const Kernels& kernels, const PixelView& pixels, Box window)
      : kernels_(kernels), pixels_(pixels), left_(window.x.begin), next_(window.y.begin) {}

  int channels() const override { return pixels_.channels; }

  void read(Image rows) override {
    kernels_.read_pixels(pixels_, left_, next_, rows);
    next_ += rows.size.height;
  }

 private:
  const Kernels& kernels_;
  const PixelView& pixels_;
  int left_;
  int next_;
};

}  // namespace stoker
