#include "jpeg/bands.h"

#include <algorithm>

namespace stoker::jpeg {
namespace {

constexpr int kBandBlocks = 1536;

}  // namespace

void Bands::open(Box mcus) {
  wanted_ = mcus;
  rows_ = {mcus.y.begin, mcus.y.begin};
  const Range columns = widened(mcus.x);
  const int most_rows = std::max(1, kBandBlocks / (columns.size() * header_.mcu_blocks));
  band_height_ = divide_up(mcus.y.size(), divide_up(mcus.y.size(), most_rows));
  cuts_.assign(1, columns.begin);
  cut(columns);
  cuts_.push_back(columns.end);
  lay_out_row();
  coefficients_.reserve(band_height_ * row_size_);
}

void Bands::lay_out_row() {
  offsets_.clear();
  int blocks = 0;
  for (size_t i = 0; i + 1 < cuts_.size(); ++i, ++blocks) {
    for (int column = cuts_[i]; column < cuts_[i + 1]; ++column, blocks += header_.mcu_blocks)
      offsets_.push_back(blocks * kBlockSize);
  }
  row_size_ = blocks * kBlockSize;
}

Range Bands::decode_next() {
  rows_ = {rows_.end, std::min(rows_.end + band_height_, wanted_.y.end)};
  fill(rows_);
  return rows_;
}

}  // namespace stoker::jpeg
