#include "jpeg/sequential_bands.h"

namespace stoker::jpeg {
namespace {

// Tracks idle while a band's last segments finish. With this many, that wait is short.
constexpr int kSegmentsPerBand = 24;

}  // namespace

Range SequentialBands::widened(Range wanted) const {
  return {wanted.begin - wanted.begin % index_.spacing(), wanted.end};
}

void SequentialBands::cut(Range columns) {
  index_.find_wraps(header_);
  const int spacing = index_.spacing(), stretches = divide_up(columns.size(), spacing);
  const int count = std::min(stretches, divide_up(kSegmentsPerBand, band_height()));
  for (int i = 1; i < count; ++i) cuts_.push_back(columns.begin + i * stretches / count * spacing);
}

void SequentialBands::fill(Range rows) {
  gather_segments(rows);
  kernels_.decode_segments(header_, tables_, bits_.data(), segments_);
}

// From the segment's checkpoint to the next one at or after its end.
Bytes SequentialBands::coded_bytes(int row, size_t cut) const {
  const size_t begin = index_.bit_at(row, cuts_[cut] / index_.spacing()) / 8;
  // Two more: the byte that the checkpoint is in, and the zero that may be stuffed after it.
  const size_t end = index_.bit_at(row, divide_up(cuts_[cut + 1], index_.spacing())) / 8 + 2;
  if (begin >= end || end > header_.scan.size()) throw Declined{"damaged seek index"};
  return header_.scan.subspan(begin, end - begin);
}

void SequentialBands::gather_segments(Range rows) {
  size_t most_bytes =
      row_size_ / kBlockSize * kMaxBlockBytes;  // past the end, if the index is wrong
  for (int y = rows.begin; y < rows.end; ++y) {
    for (size_t cut = 0; cut + 1 < cuts_.size(); ++cut) most_bytes += coded_bytes(y, cut).size();
  }
  uint8_t* const bits = bits_.reserve(most_bytes);
  uint8_t* end = bits;
  segments_.clear();
  for (int y = rows.begin; y < rows.end; ++y) {
    for (size_t cut = 0; cut + 1 < cuts_.size(); ++cut) {
      const int x = cuts_[cut], interval = header_.restart_interval;
      const Checkpoint start = index_.at(y, x / index_.spacing());
      segments_.push_back({
          .mcus = cuts_[cut + 1] - x,
          .start = start,
          .until_restart =
              interval ? interval - (y * header_.mcus.width + x) % interval : INT32_MAX,
          .bit = size_t(end - bits) * 8 + start.bit % 8,
          .blocks = row(y) + offset(x),
      });
      end = unstuff(coded_bytes(y, cut), end);
    }
  }
}

}  // namespace stoker::jpeg
