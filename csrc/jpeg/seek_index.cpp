#include "jpeg/seek_index.h"

#include <algorithm>

#include "jpeg/scan_data.h"
#include "simd/kernels.h"

namespace stoker::jpeg {

void SeekIndex::lay_out(const Header& header, size_t max_bytes) {
  if (header.scan.size() > Checkpoint::kMaxScanBytes) throw Declined{"JPEG of over 32 MiB"};
  if (header.is_progressive()) return lay_out_by_scans(header, max_bytes);
  const int affordable = static_cast<int>(max_bytes / sizeof(Checkpoint)) - 1;
  const int columns = std::max(1, affordable / header.mcus.height);
  spacing_ = divide_up(header.mcus.width, columns);
  columns_ = divide_up(header.mcus.width, spacing_);
  checkpoints_.resize(size_t(columns_) * header.mcus.height + 1);
}

void SeekIndex::lay_out_by_scans(const Header& header, size_t max_bytes) {
  columns_ = static_cast<int>(header.scans.size());
  const int rows = std::max(1, static_cast<int>(max_bytes / sizeof(Checkpoint)) / columns_);
  spacing_ = divide_up(header.mcus.height, rows);
  checkpoints_.resize(size_t(columns_) * divide_up(header.mcus.height, spacing_));
}

void SeekIndex::build(const Header& header, const HuffmanTables& tables, const Kernels& kernels,
                      ScanData& scratch) {
  check_end_of_image(scratch.read(header.scan));
  kernels.walk_scan(header, tables, scratch, spacing_, checkpoints_.data());

  // The walk counted bits of the unstuffed stream; later visits need places in the file.
  size_t passed = 0;
  for (Checkpoint& checkpoint : checkpoints_) {
    const uint32_t byte = checkpoint.bit / 8;
    while (passed < scratch.removed.size() && scratch.removed[passed] <= byte) ++passed;
    checkpoint.bit += 8 * passed;
  }
}

}  // namespace stoker::jpeg
