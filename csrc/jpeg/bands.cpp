#include "jpeg/bands.h"

#include <algorithm>

namespace stoker::jpeg {
namespace {

constexpr int kBandBlocks = 2048;

}  // namespace

void Bands::open(Box mcus) {
  wanted_ = mcus;
  rows_ = {mcus.y.begin, mcus.y.begin};
  columns_ = widened(mcus.x);
  const int row_blocks = columns_.size() * header_.mcu_blocks;
  const int most_rows = std::max(1, kBandBlocks / row_blocks);
  band_height_ = divide_up(mcus.y.size(), divide_up(mcus.y.size(), most_rows));
  memory_.reserve(band_height_ * row_blocks);
}

Range Bands::decode_next() {
  rows_ = {rows_.end, std::min(rows_.end + band_height_, wanted_.y.end)};
  fill(rows_);
  return rows_;
}

}  // namespace stoker::jpeg
