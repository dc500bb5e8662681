#include "jpeg/band_decoder.h"

#include <cstring>

#include "jpeg/scan_data.h"

namespace stoker::jpeg {
namespace {

constexpr int kBandBlocks = 1536;
// Tracks idle while a band's last segments finish. With this many, that wait is short.
constexpr int kSegmentsPerBand = 24;

}  // namespace

void BandDecoder::open(const IndexedFile& file, Box mcus) {
  file_ = &file;
  mcus_ = mcus;
  mcus_.x.begin -= mcus.x.begin % file.index.spacing();
  const int most_rows = std::max(1, kBandBlocks / (mcus_.x.size() * file.header.mcu_blocks));
  band_height_ = divide_up(mcus.y.size(), divide_up(mcus.y.size(), most_rows));
  cut_rows();
  coefficients_.reserve(band_height_ * row_size_);
}

void BandDecoder::cut_rows() {
  const int spacing = file_->index.spacing();
  const int stretches = divide_up(mcus_.x.size(), spacing);
  const int count = std::min(stretches, divide_up(kSegmentsPerBand, band_height_));
  cuts_.clear();
  for (int i = 0; i < count; ++i) cuts_.push_back(mcus_.x.begin + i * stretches / count * spacing);
  cuts_.push_back(mcus_.x.end);

  offsets_.clear();
  int blocks = 0;
  for (int i = 0; i < count; ++i) {
    for (int column = cuts_[i]; column < cuts_[i + 1]; ++column) {
      offsets_.push_back(blocks * kBlockSize);
      blocks += file_->header.mcu_blocks;
    }
    ++blocks;  // the spare one after each segment
  }
  row_size_ = blocks * kBlockSize;
}

Range BandDecoder::decode(const Kernels& kernels, int first) {
  rows_ = {first, std::min(first + band_height_, mcus_.y.end)};
  gather_segments();
  kernels.decode_segments(file_->header, file_->tables, bits_.data(), segments_);
  return rows_;
}

// From the segment's checkpoint to the next one at or after its end.
Bytes BandDecoder::coded_bytes(int row, size_t cut) const {
  const SeekIndex& index = file_->index;
  const size_t begin = index.at(row, cuts_[cut] / index.spacing()).bit / 8;
  // Two more: the byte that the checkpoint is in, and the zero that may be stuffed after it.
  const size_t end = index.at(row, divide_up(cuts_[cut + 1], index.spacing())).bit / 8 + 2;
  if (begin >= end || end > file_->header.scan.size()) throw Declined{"damaged seek index"};
  return file_->header.scan.subspan(begin, end - begin);
}

void BandDecoder::gather_segments() {
  const Header& header = file_->header;
  size_t most_bytes =
      row_size_ / kBlockSize * kMaxBlockBytes;  // past the end, if the index is wrong
  for (int y = rows_.begin; y < rows_.end; ++y) {
    for (size_t cut = 0; cut + 1 < cuts_.size(); ++cut) most_bytes += coded_bytes(y, cut).size();
  }
  uint8_t* const bits = bits_.reserve(most_bytes);
  uint8_t* end = bits;
  segments_.clear();
  for (int y = rows_.begin; y < rows_.end; ++y) {
    for (size_t cut = 0; cut + 1 < cuts_.size(); ++cut) {
      const int x = cuts_[cut], interval = header.restart_interval;
      const Checkpoint start = file_->index.at(y, x / file_->index.spacing());
      segments_.push_back({
          .mcus = cuts_[cut + 1] - x,
          .start = start,
          .until_restart = interval ? interval - (y * header.mcus.width + x) % interval : INT32_MAX,
          .bit = size_t(end - bits) * 8 + start.bit % 8,
          .blocks = coefficients_.data() + (y - rows_.begin) * row_size_ + offset(x),
      });
      end = unstuff(coded_bytes(y, cut), end);
    }
  }
}

}  // namespace stoker::jpeg
