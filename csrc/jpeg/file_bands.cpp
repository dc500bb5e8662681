#include "jpeg/file_bands.h"

#include <algorithm>

namespace stoker::jpeg {
namespace {

// The lockstep decoder is partly idle while a band's last segments finish. With this many, that
// wait is short.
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

// Returns the bytes from the segment's checkpoint to the next one at or after its end.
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

namespace {

// A scan has DC values or runs of empty blocks, never both, so a run borrows two of their fields.
constexpr int kField = Checkpoint::kMaxDc + 1;

Checkpoint checkpoint_of(const ScanReader& reader) {
  const auto& [bit, run, dc] = reader.place;
  if (reader.scan->places.begin == 0) return {bit, dc[0], dc[1], dc[2]};
  return {bit, run % kField, run / kField, 0};
}

ScanReader::Place place_at(const Scan& scan, Checkpoint at) {
  if (scan.places.begin == 0) return {at.bit, 0, {int(at.y), int(at.cb), int(at.cr)}};
  return {at.bit, int(at.y + at.cb * kField), {}};
}

}  // namespace

void ProgressiveBands::prepare() {
  readers_.resize(std::max(readers_.size(), header_.scans.size()));
  const Scan* scan = header_.scans.data();
  for (ScanReader& reader : readers()) {
    if (!reader.data.read(scan->coded).empty())
      throw Declined{"unexpected marker in the JPEG scan"};
    for (int i = 0; i < scan->component_count && scan->codes[i].counts; ++i)
      reader.codes[i].build(scan->codes[i], scan->places.begin == 0);
    reader.scan = scan++;
    reader.place = {};
  }
}

void ProgressiveBands::build_index() {
  open({{0, header_.mcus.width}, {0, 1}});
  for (int y = 0; y < header_.mcus.height; ++y) {
    if (y % index_.spacing() == 0)
      std::ranges::transform(readers(), index_.of_scans(y / index_.spacing()).begin(),
                             checkpoint_of);
    decode_row(y, header_.mcus.width, row(0));
  }
}

// A row has to be read to its end if the next has no checkpoints, or if it is two blocks high.
Range ProgressiveBands::widened(Range wanted) const {
  const bool can_stop = index_.spacing() == 1 && header_.mcu_size.height == kBlockSide;
  return {0, can_stop ? wanted.end : header_.mcus.width};
}

void ProgressiveBands::fill(Range rows) {
  const int spacing = index_.spacing();
  const int first = rows.begin - (rows.begin == wanted_.y.begin ? rows.begin % spacing : 0);
  for (int y = first; y < rows.end; ++y) {
    if (y % spacing == 0) seek(y);
    decode_row(y, cuts_.back(), row(std::max(y, rows.begin)));
  }
}

void ProgressiveBands::seek(int row) {
  const Checkpoint* checkpoint = index_.of_scans(row / index_.spacing()).data();
  for (ScanReader& reader : readers()) reader.place = place_at(*reader.scan, *checkpoint++);
}

void ProgressiveBands::decode_row(int number, int mcus, int16_t* blocks) {
  const int count = mcus * header_.mcu_blocks;
  std::fill_n(blocks, count * kBlockSize, 0);
  std::fill_n(nonzero_.reserve(count), count, 0);
  for (ScanReader& reader : readers())
    kernels_.decode_scan_row(header_, reader, {number, mcus, blocks, nonzero_.data()});
}

}  // namespace stoker::jpeg
