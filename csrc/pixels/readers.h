#pragma once

#include <algorithm>
#include <functional>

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

// How a stored picture is set upright: it is first transposed, and then flipped.
struct Orientation {
  bool transposed, mirrored, upside_down;

  // `number` is EXIF's, from 1 to 8.
  static Orientation of(int number) {
    const int flips = (number - 1) % 4;
    return {number > 4, flips == 1 || flips == 2, flips >= 2};
  }

  Size upright(Size stored) const { return transposed ? stored.transposed() : stored; }

  // Returns where a window of the upright picture is stored.
  Box stored(Box window, Size upright) const {
    const Range x = mirrored ? window.x.mirrored(upright.width) : window.x;
    const Range y = upside_down ? window.y.mirrored(upright.height) : window.y;
    return transposed ? Box{y, x} : Box{x, y};
  }
};

// Reads a window of a stored picture upright. A large window is turned a band of rows at a time.
class UprightReader final : public RowReader {
 public:
  // Starts reading a window of the stored picture.
  using OpenStored = std::function<RowReader&(Box)>;

  explicit UprightReader(const Kernels& kernels) : kernels_(kernels) {}

  // `window` is in the upright picture.
  void open(OpenStored open_stored, Orientation orientation, Size stored, int channels,
            Box window) {
    open_stored_ = std::move(open_stored);
    orientation_ = orientation;
    upright_ = orientation.upright(stored);
    channels_ = channels;
    unread_ = window;
    band_ = {};
  }

  int channels() const override { return channels_; }

  void read(Image rows) override {
    for (int y = 0; y < rows.size.height;) {
      if (band_.size.height == 0) turn_next_band();
      const int count = std::min(band_.size.height, rows.size.height - y);
      const Image from = band_.rows(0, count), to = rows.rows(y, count);
      orientation_.mirrored ? kernels_.mirror(from, to) : copy_image(from, to);
      band_ = count < band_.size.height ? band_.rows(count, band_.size.height - count) : Image{};
      y += count;
    }
  }

 private:
  // A band that is stored as columns costs a pass over the file, so bands are large.
  static constexpr int kBandBytes = 32 << 20;

  void turn_next_band() {
    Box band = unread_;
    band.y.end = std::min(band.y.end, band.y.begin + kBandBytes / (channels_ * band.x.size()));
    unread_.y.begin = band.y.end;
    const Box stored = orientation_.stored(band, upright_);
    band_ = allocate_image(stored_, stored.size(), channels_);
    open_stored_(stored).read(band_);
    if (orientation_.transposed) {
      const Image transposed = allocate_image(transposed_, band.size(), channels_);
      kernels_.transpose_image(band_, transposed);
      band_ = transposed;
    }
    if (orientation_.upside_down) band_ = band_.upside_down();
  }

  const Kernels& kernels_;
  OpenStored open_stored_;
  Orientation orientation_{};
  Size upright_;
  int channels_ = 0;
  Box unread_;
  Image band_;  // The rows that are turned and not yet read.
  Buffer<uint8_t> stored_, transposed_;
};

}  // namespace stoker
