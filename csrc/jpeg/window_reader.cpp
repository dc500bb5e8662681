#include "jpeg/window_reader.h"

#include <cstring>

namespace stoker::jpeg {

void WindowReader::open(Bands& bands, Box window) {
  const Header& header = *(header_ = &bands.header());
  window_ = window;
  // Chroma reaches at least as far as luma does.
  const int last = header.component_count - 1;
  const Size blocks = header.components[last].blocks;
  const Box samples = Plane::samples_under(header, last, window);
  const Size mcu{blocks.width * kBlockSide, blocks.height * kBlockSide};
  const Box mcus{{samples.x.begin / mcu.width, divide_up(samples.x.end, mcu.width)},
                 {samples.y.begin / mcu.height, divide_up(samples.y.end, mcu.height)}};
  upsample_across_ = mcu.width != header.mcu_size.width;
  upsample_down_ = mcu.height != header.mcu_size.height;
  next_row_ = window.y.begin;
  next_mcu_row_ = mcus.y.begin;

  (bands_ = &bands)->open(mcus);
  for (int c = 0; c <= last; ++c) planes_[c].open(header, c, window, bands);
  for (Buffer<uint8_t>& row : upsampled_) row.reserve(window.x.size());
}

void WindowReader::read(Image rows) {
  clock_.enter(kColour);
  for (int i = 0; i < rows.size.height; ++i, ++next_row_) {
    const bool needs_next = upsample_down_ && next_row_ + 1 < header_->size.height;
    decode_through(next_row_ + needs_next);
    convert_row(next_row_, rows.rows(i, 1));
  }
}

void WindowReader::decode_through(int y) {
  while (y >= next_mcu_row_ * header_->mcu_size.height) {
    clock_.enter(kHuffman);
    const Range band = bands_->decode_next();
    clock_.enter(kIdct);
    for (int c = 0; c < header_->component_count; ++c) planes_[c].add_band(kernels_, *bands_, band);
    clock_.enter(kColour);
    next_mcu_row_ = band.end;
  }
}

void WindowReader::convert_row(int y, Image row) {
  const uint8_t* luma = planes_[0].at(window_.x.begin, y);
  if (header_->component_count == 1) {
    std::memcpy(row.line(0, 0), luma, row.size.width);
  } else {
    kernels_.ycc_to_rgb(luma, chroma_row(1, y), chroma_row(2, y), row);
  }
}

const uint8_t* WindowReader::chroma_row(int component, int y) {
  const Plane& plane = planes_[component];
  const Range pixels = window_.x;
  const int x = upsample_across_ ? pixels.begin / 2 : pixels.begin;
  const uint8_t* near = plane.at(x, upsample_down_ ? y / 2 : y);
  const uint8_t* far = upsample_down_ ? plane.at(x, y / 2 + (y % 2 ? 1 : -1)) : nullptr;
  uint8_t* const to = upsampled_[component - 1].data();
  if (upsample_across_) {
    kernels_.upsample_across(near, far, divide_up(pixels.end, 2) - x, to);
    return to + pixels.begin % 2;
  }
  if (!upsample_down_) return near;
  kernels_.upsample_down(near, far, y % 2, pixels.size(), to);
  return to;
}

}  // namespace stoker::jpeg
