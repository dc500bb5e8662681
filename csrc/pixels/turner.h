#pragma once

#include <algorithm>
#include <functional>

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

// Reads a window of a stored picture upright. A large window is turned a band of rows at a time.
class Turner final : public RowReader {
 public:
  // Starts reading a window of the stored picture.
  using OpenStored = std::function<RowReader&(Box)>;

  explicit Turner(const Kernels& kernels) : kernels_(kernels) {}

  void open(OpenStored open_stored, Turn turn, Size upright, Box window) {
    open_stored_ = std::move(open_stored);
    turn_ = turn;
    upright_ = upright;
    unread_ = window;
    band_ = {};
  }

  void read(Image rows) override {
    for (int y = 0; y < rows.size.height;) {
      if (band_.size.height == 0) turn_next_band();
      const int count = std::min(band_.size.height, rows.size.height - y);
      const Image from = band_.rows(0, count), to = rows.rows(y, count);
      turn_.mirrored ? kernels_.mirror(from, to) : copy_image(from, to);
      band_ = count < band_.size.height ? band_.rows(count, band_.size.height - count) : Image{};
      y += count;
    }
  }

 private:
  // A band that is stored as columns costs a pass over the file, so bands are large.
  static constexpr int kBandBytes = 32 << 20;

  void turn_next_band() {
    Box band = unread_;
    band.y.end = std::min(band.y.end, band.y.begin + kBandBytes / (kChannels * band.x.size()));
    unread_.y.begin = band.y.end;
    const Box stored = turn_.stored(band, upright_);
    band_ = allocate_image(stored_, stored.size());
    open_stored_(stored).read(band_);
    if (turn_.transposed) {
      const Image transposed = allocate_image(transposed_, band.size());
      kernels_.transpose_image(band_, transposed);
      band_ = transposed;
    }
    if (turn_.upside_down) band_ = band_.upside_down();
  }

  const Kernels& kernels_;
  OpenStored open_stored_;
  Turn turn_{};
  Size upright_;
  Box unread_;
  Image band_;  // the rows that are turned and not yet read
  Buffer<uint8_t> stored_, transposed_;
};

}  // namespace stoker
