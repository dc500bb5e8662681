#include "pixels/resizer.h"

namespace stoker {
namespace {

// The vertical pass holds about this much of its input at a time.
constexpr int64_t kBandBytes = 4 << 20;

// Pixels are rounded between the passes, so their order shows in the result. It depends on the
// sizes of the whole images, not on the window.
bool resizes_height_first(Resampling resampling, ResizeAxis across, ResizeAxis down) {
  const int rows_saved = down.from - down.to, columns_saved = across.from - across.to;
  if (rows_saved <= 0) return false;
  if (resampling == Resampling::kPillow12_2) return down.from > int64_t{100} * across.from;
  return resampling == Resampling::kPillow13 && rows_saved > 2 * columns_saved;
}

}  // namespace

Box Resizer::prepare(const Kernels& kernels, ResizeAxis across, ResizeAxis down, Filter filter,
                     Resampling resampling, Box window) {
  kernels_ = &kernels;
  filter_ = filter;
  resampling_ = resampling;
  across_ = across;
  down_ = down;
  window_ = window;

  Box needed = window;
  if (across.changes()) {
    kernels.compute_taps(filter, resampling, across, window.x, column_taps_);
    needed.x = column_taps_.inputs;
  }
  if (down.changes()) {
    kernels.compute_taps(filter, resampling, down, window.y, row_taps_);
    needed.y = row_taps_.inputs;
  }
  input_size_ = needed.size();
  return needed;
}

Image Resizer::run(RowReader& input, StageClock& clock) {
  if (!across_.changes()) return read_and_resample_rows(input, clock);
  if (resizes_height_first(resampling_, across_, down_))
    return resample_columns(read_and_resample_rows(input, clock));
  const Image image = read_and_resample_columns(input, clock);
  return down_.changes() ? resample_rows(image) : image;
}

// Works a strip at a time, so that full-width pixels stay in the cache.
Image Resizer::read_and_resample_columns(RowReader& input, StageClock& clock) {
  const int strip_rows = kernels_->strip_rows;
  const Image strip = allocate_image(input_[0], {input_size_.width, strip_rows}, input.channels());
  const Image to = allocate_image(columns_resampled_, {window_.x.size(), input_size_.height},
                                  input.channels(), kTileSide);
  for (int y = 0; y < to.size.height; y += strip_rows) {
    const int count = std::min(strip_rows, to.size.height - y);
    input.read(strip.rows(0, count));
    clock.enter(kResize);
    kernels_->resample_columns(strip.rows(0, count), column_taps_, to.rows(y, count), transposed_);
  }
  return to;
}

// Works a band of outputs at a time. The rows that two bands share are copied from the earlier.
Image Resizer::read_and_resample_rows(RowReader& input, StageClock& clock) {
  const int width = input_size_.width, height = window_.y.size();
  const Image to = allocate_image(rows_resampled_, {width, height}, input.channels());
  const int64_t bands = divide_up(int64_t{to.channels} * width * input_size_.height, kBandBytes);
  const int band_height = static_cast<int>(divide_up<int64_t>(height, bands));
  int next_row = row_taps_.inputs.begin;
  Image earlier;
  for (int y = 0, turn = 0; y < height; y += band_height, turn ^= 1) {
    const int count = std::min(band_height, height - y), first = window_.y.begin + y;
    if (count < height) {
      kernels_->compute_taps(filter_, resampling_, down_, {first, first + count}, row_taps_);
    }
    // A filter that does not antialias passes over rows, which must still be read.
    row_taps_.inputs.begin = std::min(row_taps_.inputs.begin, next_row);
    const Image band = allocate_image(input_[turn], {width, row_taps_.inputs.size()}, to.channels);
    const int shared = next_row - row_taps_.inputs.begin;
    if (shared > 0)
      copy_image(earlier.rows(earlier.size.height - shared, shared), band.rows(0, shared));
    input.read(band.rows(shared, band.size.height - shared));
    clock.enter(kResize);
    kernels_->resample_rows(band, row_taps_, to.rows(y, count));
    next_row = row_taps_.inputs.end;
    earlier = band;
  }
  return to;
}

Image Resizer::resample_columns(Image from) {
  const Image to = allocate_image(columns_resampled_, window_.size(), from.channels, kTileSide);
  for (int y = 0; y < to.size.height; y += kernels_->strip_rows) {
    const int count = std::min(kernels_->strip_rows, to.size.height - y);
    kernels_->resample_columns(from.rows(y, count), column_taps_, to.rows(y, count), transposed_);
  }
  return to;
}

// The lines of `from` are padded to whole tiles, and the kernel needs the same padding in both.
Image Resizer::resample_rows(Image from) {
  const Image to = allocate_image(rows_resampled_, window_.size(), from.channels, kTileSide);
  kernels_->resample_rows(from, row_taps_, to);
  return to;
}

}  // namespace stoker
