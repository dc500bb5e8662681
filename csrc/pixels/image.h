#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/buffer.h"
#include "base/geometry.h"

namespace stoker {

// The number of channels in a colour image. A grey image has one.
constexpr int kRgb = 3;

// A colour for padding or filling. A grey image uses only the first level.
using Colour = std::array<uint8_t, kRgb>;

// A view of 8-bit pixels. Each row holds one line for each channel, so a vertical filter can treat
// a row as one long line.
struct Image {
  uint8_t* data = nullptr;
  Size size;
  int channels = 0;
  ptrdiff_t line_stride = 0;
  ptrdiff_t row_stride = 0;

  uint8_t* line(int y, int channel) const { return data + y * row_stride + channel * line_stride; }
  Image rows(int first, int count) const {
    return {line(first, 0), {size.width, count}, channels, line_stride, row_stride};
  }
  Image window(Box box) const {
    return {line(box.y.begin, 0) + box.x.begin, box.size(), channels, line_stride, row_stride};
  }
  Image upside_down() const {
    return {line(size.height - 1, 0), size, channels, line_stride, -row_stride};
  }
  // Returns a view for reading only, in which a grey image has three equal channels.
  Image as_rgb() const { return {data, size, kRgb, channels == 1 ? 0 : line_stride, row_stride}; }
};

// A view of pixels that belong to someone else, such as a user's array, in any layout.
struct PixelView {
  const uint8_t* data;
  Size size;
  int channels;
  ptrdiff_t row_stride, column_stride, channel_stride;

  const uint8_t* at(int x, int y) const { return data + y * row_stride + x * column_stride; }

  static PixelView of(Image image) {
    return {image.data, image.size, image.channels, image.row_stride, 1, image.line_stride};
  }
};

inline void copy_image(const Image from, const Image to) {
  for (int y = 0; y < to.size.height; ++y) {
    for (int c = 0; c < to.channels; ++c)
      std::memcpy(to.line(y, c), from.line(y, c), to.size.width);
  }
}

// Transposes work in squares of this many pixels a side.
constexpr int kTileSide = 16;

// Lines are padded to a multiple of `line_step`; the default lets kernels write whole vectors.
// Spare rows follow, so that a tile or a pair of rows can start at any row.
inline Image allocate_image(Buffer<uint8_t>& buffer, Size size, int channels,
                            int line_step = kMaxVector) {
  const ptrdiff_t line_stride = round_up<ptrdiff_t>(size.width, line_step);
  // A row is an odd number of cache lines, so that a column does not crowd into a few cache sets.
  const ptrdiff_t row_stride = round_up<ptrdiff_t>(channels * line_stride, kMaxVector) | kMaxVector;
  const size_t rows = size_t(size.height) + kTileSide;
  return {buffer.reserve(rows * row_stride), size, channels, line_stride, row_stride};
}

// Gives the rows of a picture from top to bottom, so that a large one need never be held whole.
class RowReader {
 public:
  virtual int channels() const = 0;

  // Fills `rows` with the next rows. It has `channels()` channels, and its lines are padded to
  // whole vectors.
  virtual void read(Image rows) = 0;

 protected:
  ~RowReader() = default;
};

}  // namespace stoker
