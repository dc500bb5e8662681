#include "jpeg/seek_index.h"

#include <algorithm>

#include "jpeg/scan_data.h"
#include "simd/kernels.h"

namespace stoker::jpeg {

void SeekIndex::lay_out(const Header& header, size_t max_bytes) {
  const int affordable = static_cast<int>(max_bytes / sizeof(Checkpoint)) - 1;
  const int columns = std::max(1, affordable / header.mcus.height);
  spacing_ = divide_up(header.mcus.width, columns);
  columns_ = divide_up(header.mcus.width, spacing_);
  checkpoints_.resize(size_t(columns_) * header.mcus.height + 1);
}

void SeekIndex::build(const Header& header, const HuffmanTables& tables, const Kernels& kernels,
                      ScanData& scratch) {
  if (header.scan.size() > Checkpoint::kMaxScanBytes) throw Declined{"JPEG of over 32 MiB"};
  scratch.read(header);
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
