#include "jpeg/window_reader.h"

#include <bit>
#include <cstring>

#include "jpeg/blocks.h"

namespace stoker::jpeg {
namespace {

// How many pixels one sample spans.
Size sample_span(const Header& header, int component) {
  const Size luma = header.components[0].blocks, own = header.components[component].blocks;
  return {luma.width / own.width, luma.height / own.height};
}

// An upsampled pixel is a blend of its own sample and the one on its nearer side.
Range samples_along(Range pixels, int span, int side) {
  if (span == 1) return pixels;
  return {std::max(pixels.begin - 1, 0) / 2, std::min(pixels.end, side - 1) / 2 + 1};
}

Range blocks_along(Range samples) {
  return {samples.begin / kBlockSide, divide_up(samples.end, kBlockSide)};
}

}  // namespace

Box Plane::samples_under(const Header& header, int component, Box window) {
  const Size span = sample_span(header, component);
  return {samples_along(window.x, span.width, header.size.width),
          samples_along(window.y, span.height, header.size.height)};
}

void Plane::open(const Header& header, int component, Box window, const Bands& bands) {
  component_ = &header.components[component];
  const Size span = sample_span(header, component), per_mcu = component_->blocks;
  size_ = {divide_up(header.size.width, span.width), divide_up(header.size.height, span.height)};
  upsampled_across_ = span.width == 2;
  const Box samples = samples_under(header, component, window);
  blocks_ = {blocks_along(samples.x), blocks_along(samples.y)};

  const int first_in_mcu = header.first_block_of(component);
  const int shift = per_mcu.width - 1;  // one or two blocks across
  const auto offset = [&](int x) {
    return bands.offset(x >> shift) + (first_in_mcu + (x & shift)) * kBlockSize;
  };
  left_offsets_.clear();
  right_offsets_.clear();
  for (int x = blocks_.x.begin; x < blocks_.x.end; x += 2) {
    left_offsets_.push_back(offset(x));
    right_offsets_.push_back(offset(std::min(x + 1, blocks_.x.end - 1)));
  }

  const size_t pairs = left_offsets_.size();
  stride_ = round_up<ptrdiff_t>(pairs * 2 * kBlockSide + 2, kMaxVector) | kMaxVector;
  ring_rows_ = std::bit_ceil<unsigned>((bands.band_height() + 1) * per_mcu.height * kBlockSide);
  samples_.reserve(ring_rows_ * stride_);
  const size_t most_queued = pairs * bands.band_height() * per_mcu.height + BlockPairs::kGroup;
  left_.reserve(most_queued);
  right_.reserve(most_queued);
  pixels_.reserve(most_queued);
}

void Plane::add_band(const Kernels& kernels, const Bands& bands, Range mcu_rows) {
  const Size per_mcu = component_->blocks;
  const Range rows =
      blocks_.y.intersection({mcu_rows.begin * per_mcu.height, mcu_rows.end * per_mcu.height});
  if (rows.size() == 0) return;
  queued_ = 0;
  for (int y = rows.begin; y < rows.end; ++y) {
    queue_block_row(bands.row(y / per_mcu.height) + y % per_mcu.height * per_mcu.width * kBlockSize,
                    at(blocks_.x.begin * kBlockSide, y * kBlockSide));
  }
  // The last group is filled up with repeats of its last pair.
  std::fill_n(left_.data() + queued_, BlockPairs::kGroup, left_.data()[queued_ - 1]);
  std::fill_n(right_.data() + queued_, BlockPairs::kGroup, right_.data()[queued_ - 1]);
  std::fill_n(pixels_.data() + queued_, BlockPairs::kGroup, pixels_.data()[queued_ - 1]);
  const BlockPairs pairs{left_.data(), right_.data(), pixels_.data(), queued_};
  if (!kernels.inverse_dct(pairs, component_->quantisers.data(), stride_)) {
    throw Declined{"JPEG coefficients out of range"};
  }
  if (upsampled_across_) extend_edges(rows);
}

void Plane::queue_block_row(const int16_t* blocks, uint8_t* pixels) {
  const size_t count = left_offsets_.size();
  const int *left_offsets = left_offsets_.data(), *right_offsets = right_offsets_.data();
  const int16_t **left = left_.data() + queued_, **right = right_.data() + queued_;
  uint8_t** to = pixels_.data() + queued_;
  for (size_t i = 0; i < count; ++i) {
    left[i] = blocks + left_offsets[i];
    right[i] = blocks + right_offsets[i];
    to[i] = pixels + i * 2 * kBlockSide;
  }
  queued_ += count;
}

// Upsampling reads one sample beyond each end of a row, and libjpeg repeats the edge there.
void Plane::extend_edges(Range rows) const {
  const bool at_left = blocks_.x.begin == 0, at_right = blocks_.x.end * kBlockSide >= size_.width;
  if (!at_left && !at_right) return;
  const int width = size_.width - blocks_.x.begin * kBlockSide;
  for (int y = rows.begin; y < rows.end; ++y) {
    uint8_t* row = at(blocks_.x.begin * kBlockSide, y * kBlockSide);
    for (int i = 0; i < kBlockSide; ++i, row += stride_) {
      if (at_left) row[-1] = row[0];
      if (at_right) row[width] = row[width - 1];
    }
  }
}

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
