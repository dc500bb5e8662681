#include "jpeg/file_bands.h"

#include <algorithm>

#include "jpeg/streams.h"
#include "jpeg/symbols.h"

namespace stoker::jpeg {
namespace {

// Gives the segments of a band to `decode_streams`. A run ends at each restart marker.
class SegmentRuns {
 public:
  struct Stream {
    Run run;
    int next_mcu;  // after this run
    int end_mcu;
  };

  SegmentRuns(const Header& header, const Kernels& kernels, std::span<const Segment> segments,
              uint8_t* bits, const BlockMemory& memory)
      : header_(header),
        kernels_(kernels),
        waiting_(segments),
        bits_(bits),
        end_(bits),
        memory_(memory) {}

  bool start(Stream& stream) {
    if (waiting_.empty()) return false;
    const Segment& segment = waiting_.front();
    waiting_ = waiting_.subspan(1);
    const auto bit = static_cast<uint32_t>(8 * (end_ - bits_) + segment.first_bit);
    const Bytes rest = header_.scan.subspan(segment.coded.data() - header_.scan.data());
    end_ = copy_coded_bytes(kernels_, rest, segment.coded.size(), end_);
    stream.next_mcu = segment.first_mcu;
    stream.end_mcu = segment.first_mcu + segment.mcus;
    start_run(stream, bit, segment.first_block);
    return true;
  }

  bool go_on(Stream& stream, uint32_t bit, int places_left) const {
    require_valid(places_left <= 0);
    if (stream.next_mcu == stream.end_mcu) return false;
    start_run(stream, round_up<uint32_t>(bit, 8), stream.run.first_block + stream.run.blocks);
    return true;
  }

 private:
  void start_run(Stream& stream, uint32_t bit, int first_block) const {
    const int mcus =
        std::min(stream.end_mcu - stream.next_mcu, header_.mcus_before_restart(stream.next_mcu));
    stream.next_mcu += mcus;
    stream.run = {bit, first_block, mcus * header_.mcu_blocks};
    std::fill_n(memory_.block(first_block), stream.run.blocks * kBlockSize, 0);
  }

  const Header& header_;
  const Kernels& kernels_;
  std::span<const Segment> waiting_;
  uint8_t *bits_, *end_;
  const BlockMemory& memory_;
};

}  // namespace

void SequentialBands::prepare() {
  tables_.build(header_);
  walk_.forget();
}

Range SequentialBands::widened(Range wanted) const {
  if (walk_.can_give(wanted_.y.begin * header_.mcus.width + wanted.begin)) return wanted;
  return {wanted.begin - wanted.begin % index_.spacing(), wanted.end};
}

void SequentialBands::fill(Range rows) {
  if (walk_.can_give(rows.begin * header_.mcus.width + columns_.begin)) {
    for (int y = rows.begin; y < rows.end; ++y)
      walk_.copy(y * header_.mcus.width + columns_.begin, columns_.size(), row(y));
    return;
  }
  if (rows.begin == wanted_.y.begin) index_.find_wraps(header_);
  // If the index is wrong, a segment may be read past its end.
  const size_t most_bytes = cut_into_segments(rows) + row_size() / kBlockSize * kMaxBlockBytes;
  if (most_bytes > UINT32_MAX / 8) throw Declined{"damaged seek index"};
  SegmentRuns runs(header_, kernels_, segments_, bits_.reserve(most_bytes), memory_);
  decode_streams(kernels_, {header_, tables_, bits_.data(), memory_, false}, runs);
  add_up_dc(rows);
}

// Returns the room that their bytes need. Each segment takes a share of the bytes that are left, so
// the first are long, and the last are short enough for all streams to end together.
size_t SequentialBands::cut_into_segments(Range rows) {
  constexpr int kShares = Streams::kMost + 2;
  const int spacing = index_.spacing();
  const Range stretches{columns_.begin / spacing, divide_up(columns_.end, spacing)};
  size_t bits_left = 0, room = 0;
  for (int y = rows.begin; y < rows.end; ++y)
    bits_left += index_.bit_at(y, stretches.end) - index_.bit_at(y, stretches.begin);
  segments_.clear();
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int first = stretches.begin, last; first < stretches.end; first = last) {
      const size_t begin = index_.bit_at(y, first), goal = begin + bits_left / kShares;
      for (last = first + 1; last < stretches.end && index_.bit_at(y, last + 1) <= goal;) ++last;
      const size_t end = index_.bit_at(y, last);
      // Two more: the byte that the checkpoint is in, and the zero that may be stuffed after it.
      if (begin > end || end / 8 + 2 > header_.scan.size()) throw Declined{"damaged seek index"};
      const int x = first * spacing;
      segments_.push_back({
          .coded = header_.scan.subspan(begin / 8, end / 8 + 2 - begin / 8),
          .first_bit = static_cast<int>(begin % 8),
          .first_mcu = y * header_.mcus.width + x,
          .mcus = std::min(last * spacing, columns_.end) - x,
          .first_block = static_cast<int>((row(y) + offset(x) - row(rows.begin)) / kBlockSize),
      });
      bits_left -= end - begin;
      room += segments_.back().coded.size() + kMaxVector;
    }
  }
  return room;
}

// Turns the DC differences in the notes into the blocks' values.
void SequentialBands::add_up_dc(Range rows) const {
  const BlockNote* note = memory_.note(0);
  int16_t* block = memory_.block(0);
  for (int y = rows.begin; y < rows.end; ++y) {
    const Checkpoint start = index_.at(y, columns_.begin / index_.spacing());
    std::array<int, kMaxComponents> dc{int(start.y), int(start.cb), int(start.cr)};
    for (int x = columns_.begin; x < columns_.end; dc = {}) {
      const int mcus =
          std::min(columns_.end - x, header_.mcus_before_restart(y * header_.mcus.width + x));
      x += mcus;
      for_each_block(header_, mcus, [&](int component) {
        *block = static_cast<int16_t>(dc[component] += note++->dc);
        block += kBlockSize;
      });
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
    if (!reader.data.read(kernels_, scan->coded, kMaxMcuBlocks).empty())
      throw Declined{"unexpected marker in the JPEG scan"};
    for (int i = 0; i < scan->component_count && scan->codes[i].counts; ++i)
      reader.codes[i].build(scan->codes[i], scan->places.begin == 0, scan->max_size());
    reader.scan = scan++;
    reader.place = {};
  }
  indexed_rows_ = header_.mcus.height;
}

void ProgressiveBands::finish_index() {
  open({{0, header_.mcus.width}, {0, 1}});
  index_through(header_.mcus.height - 1, {}, row(0));
}

// Leaves the coefficients of that row in `blocks`.
void ProgressiveBands::index_through(int row, Range wanted, int16_t* blocks) {
  for (; indexed_rows_ <= row; ++indexed_rows_) {
    if (indexed_rows_ % index_.spacing() == 0) {
      std::ranges::transform(readers(), index_.of_scans(indexed_rows_ / index_.spacing()).begin(),
                             checkpoint_of);
    }
    decode_row(indexed_rows_, header_.mcus.width, indexed_rows_ == row ? wanted : Range{}, blocks);
  }
}

// A row has to be read to its end if the next has no checkpoints, or if it is two blocks high.
Range ProgressiveBands::widened(Range wanted) const {
  const bool can_stop = indexed_rows_ == header_.mcus.height && index_.spacing() == 1 &&
                        header_.mcu_size.height == kBlockSide;
  return {0, can_stop ? wanted.end : header_.mcus.width};
}

void ProgressiveBands::fill(Range rows) {
  if (indexed_rows_ < header_.mcus.height) {
    for (int y = rows.begin; y < rows.end; ++y) index_through(y, wanted_.x, row(y));
    return;
  }
  const int spacing = index_.spacing();
  const int first = rows.begin - (rows.begin == wanted_.y.begin ? rows.begin % spacing : 0);
  for (int y = first; y < rows.end; ++y) {
    if (y % spacing == 0) seek(y);
    decode_row(y, columns_.end, y < rows.begin ? Range{} : wanted_.x, row(std::max(y, rows.begin)));
  }
}

void ProgressiveBands::seek(int row) {
  const Checkpoint* checkpoint = index_.of_scans(row / index_.spacing()).data();
  for (ScanReader& reader : readers()) reader.place = place_at(*reader.scan, *checkpoint++);
}

void ProgressiveBands::decode_row(int number, int mcus, Range wanted, int16_t* blocks) {
  const int count = mcus * header_.mcu_blocks;
  std::fill(blocks + offset(wanted.begin), blocks + offset(wanted.end), 0);
  std::fill_n(nonzero_.reserve(count), count, 0);
  for (ScanReader& reader : readers())
    kernels_.decode_scan_row(header_, reader, {number, mcus, wanted, blocks, nonzero_.data()});
}

}  // namespace stoker::jpeg
