#pragma once

#include "jpeg/indexed_bands.h"
#include "jpeg/scan_reader.h"

namespace stoker::jpeg {

// Reads all the scans of a progressive file side by side, so that the picture is never held whole.
class ProgressiveBands final : public IndexedBands {
 public:
  using IndexedBands::IndexedBands;

  void prepare() override;
  void build_index() override;

 private:
  Range widened(Range wanted) const override;
  void fill(Range rows) override;

  std::span<ScanReader> readers() { return std::span(readers_).first(header_.scans.size()); }
  void seek(int row);
  void decode_row(int number, int mcus, int16_t* blocks);

  std::vector<ScanReader> readers_;
  Buffer<uint64_t> nonzero_;
};

}  // namespace stoker::jpeg
