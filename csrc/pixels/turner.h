#pragma once

#include "pixels/image.h"
#include "simd/kernels.h"

namespace stoker {

// What sets a stored picture upright: first the transpose, then the flips.
struct Turn {
  bool transposed, mirrored, upside_down;

  // From EXIF's number, 1 to 8.
  static Turn of(int orientation) {
    const int flips = (orientation - 1) % 4;
    return {orientation > 4, flips == 1 || flips == 2, flips >= 2};
  }

  Size upright(Size stored) const { return transposed ? stored.transposed() : stored; }

  // Where a window of the upright picture is stored.
  Box stored(Box window, Size upright) const {
    const Range x = mirrored ? window.x.mirrored(upright.width) : window.x;
    const Range y = upside_down ? window.y.mirrored(upright.height) : window.y;
    return transposed ? Box{y, x} : Box{x, y};
  }
};

// Gives the rows of a window upright. It has to hold the whole window to do so.
class Turner final : public RowReader {
 public:
  explicit Turner(const Kernels& kernels) : kernels_(kernels) {}

  void open(RowReader& source, Size stored, Turn turn) {
    image_ = allocate_image(stored_, stored);
    source.read(image_);
    if (turn.transposed) {
      const Image transposed = allocate_image(transposed_, stored.transposed());
      kernels_.transpose_image(image_, transposed);
      image_ = transposed;
    }
    if (turn.upside_down) image_ = image_.upside_down();
    mirrored_ = turn.mirrored;
    next_ = 0;
  }

  void read(Image rows) override {
    const Image from = image_.rows(next_, rows.size.height);
    mirrored_ ? kernels_.mirror(from, rows) : copy_image(from, rows);
    next_ += rows.size.height;
  }

 private:
  const Kernels& kernels_;
  Buffer<uint8_t> stored_, transposed_;
  Image image_;
  bool mirrored_ = false;
  int next_ = 0;
};

}  // namespace stoker
