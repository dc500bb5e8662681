#pragma once

#include "jpeg/bands.h"
#include "jpeg/blocks.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/scan_data.h"
#include "jpeg/seek_index.h"

namespace stoker::jpeg {

// Bands that are decoded from a file, from the checkpoints of its index on.
class IndexedBands : public Bands {
 public:
  IndexedBands(const Header& header, const Kernels& kernels, SeekIndex& index)
      : Bands(header, kernels), index_(index) {}

  // Call this after the header has changed. Both functions throw Declined for an invalid file.
  virtual void prepare() = 0;
  // Fills in the index, once that has been laid out, by going through the whole file.
  virtual void build_index() = 0;

 protected:
  ~IndexedBands() = default;

  SeekIndex& index_;
};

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
