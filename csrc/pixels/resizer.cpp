#include "pixels/resizer.h"

namespace stoker {

Box Resizer::prepare(const Kernels& kernels, Size from, Size to, Filter filter, Box window) {
  kernels_ = &kernels;
  across_ = from.width != to.width;
  down_ = from.height != to.height;
  // Pixels are rounded between the passes, so their order shows. It follows the whole sizes.
  const int rows_saved = from.height - to.height, columns_saved = from.width - to.width;
  down_first_ = rows_saved > 0 && rows_saved > 2 * columns_saved;

  Box needed = window;
  if (across_) {
    kernels.compute_taps(filter, from.width, to.width, window.x, column_taps_);
    needed.x = column_taps_.inputs;
  }
  if (down_) {
    kernels.compute_taps(filter, from.height, to.height, window.y, row_taps_);
    needed.y = row_taps_.inputs;
  }
  input_size_ = needed.size();
  output_size_ = window.size();
  return needed;
}

Image Resizer::run(RowReader& input, StageClock& clock) {
  if (across_ && !down_first_) {
    const Image image = read_and_resample_columns(input, clock);
    return down_ ? resample_rows(image, kTileSide) : image;
  }
  Image image = read_whole(input);
  clock.enter(kResize);
  if (down_) image = resample_rows(image, kMaxVector);
  return across_ ? resample_columns(image) : image;
}

Image Resizer::read_whole(RowReader& input) {
  const Image image = allocate_image(input_, input_size_);
  input.read(image);
  return image;
}

// A strip at a time, so that full-width pixels stay in the cache, and are never all held.
Image Resizer::read_and_resample_columns(RowReader& input, StageClock& clock) {
  const int strip_rows = kernels_->strip_rows;
  const Image strip = allocate_image(input_, {input_size_.width, strip_rows});
  const Image to =
      allocate_image(columns_resampled_, {output_size_.width, input_size_.height}, kTileSide);
  for (int y = 0; y < to.size.height; y += strip_rows) {
    const int count = std::min(strip_rows, to.size.height - y);
    input.read(strip.rows(0, count));
    clock.enter(kResize);
    kernels_->resample_columns(strip.rows(0, count), column_taps_, to.rows(y, count), transposed_);
  }
  return to;
}

Image Resizer::resample_columns(Image from) {
  const Image to = allocate_image(columns_resampled_, output_size_, kTileSide);
  for (int y = 0; y < to.size.height; y += kernels_->strip_rows) {
    const int count = std::min(kernels_->strip_rows, to.size.height - y);
    kernels_->resample_columns(from.rows(y, count), column_taps_, to.rows(y, count), transposed_);
  }
  return to;
}

// `line_step` is the one that `from` was allocated with.
Image Resizer::resample_rows(Image from, int line_step) {
  const Image to =
      allocate_image(rows_resampled_, {from.size.width, output_size_.height}, line_step);
  kernels_->resample_rows(from, row_taps_, to);
  return to;
}

}  // namespace stoker
