#pragma once

#include "jpeg/blocks.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/indexed_bands.h"
#include "jpeg/scan_data.h"

namespace stoker::jpeg {

// Cuts each band of a sequential file into segments, which are decoded in lockstep.
class SequentialBands final : public IndexedBands {
 public:
  using IndexedBands::IndexedBands;

  void prepare() override { tables_.build(header_); }
  void build_index() override { index_.build(header_, tables_, kernels_, scan_); }

 private:
  Range widened(Range wanted) const override;
  void cut(Range columns) override;
  void fill(Range rows) override;

  Bytes coded_bytes(int row, size_t cut) const;
  void gather_segments(Range rows);

  HuffmanTables tables_;
  ScanData scan_;
  std::vector<Segment> segments_;
  Buffer<uint8_t> bits_;
};

}  // namespace stoker::jpeg
