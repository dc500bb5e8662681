#include "jpeg/seek_index.h"

#include <algorithm>

namespace stoker::jpeg {
namespace {

constexpr size_t kWrapBits = size_t{1} << Checkpoint::kPositionBits;
constexpr size_t kMaxScanBytes = 256 << 20;  // The walk records positions in 32 bits.

}  // namespace

void SeekIndex::lay_out(const Header& header, size_t max_bytes) {
  if (header.scan.size() > kMaxScanBytes) throw Declined{"JPEG of over 256 MiB"};
  if (header.is_progressive()) return lay_out_by_scans(header, max_bytes);
  const int affordable = static_cast<int>(max_bytes / sizeof(Checkpoint)) - 1;
  const int columns = std::max(1, affordable / header.mcus.height);
  spacing_ = divide_up(header.mcus.width, columns);
  columns_ = divide_up(header.mcus.width, spacing_);
  checkpoints_.resize(size_t(columns_) * header.mcus.height + 1);
}

void SeekIndex::lay_out_by_scans(const Header& header, size_t max_bytes) {
  for (const Scan& scan : header.scans) {
    if (8 * scan.coded.size() >= kWrapBits) throw Declined{"progressive scan of over 32 MiB"};
  }
  columns_ = static_cast<int>(header.scans.size());
  const int rows = std::max(1, static_cast<int>(max_bytes / sizeof(Checkpoint)) / columns_);
  spacing_ = divide_up(header.mcus.height, rows);
  checkpoints_.resize(size_t(columns_) * divide_up(header.mcus.height, spacing_));
}

// Checkpoints are at most a row of MCUs apart, which is always less than 32 MiB.
void SeekIndex::find_wraps(const Header& header) {
  wraps_.clear();
  if (8 * header.scan.size() < kWrapBits) return;
  for (size_t i = 1; i < checkpoints_.size(); ++i) {
    if (checkpoints_[i].bit < checkpoints_[i - 1].bit) wraps_.push_back(i);
  }
}

}  // namespace stoker::jpeg
