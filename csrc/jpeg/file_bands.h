#pragma once

#include "jpeg/bands.h"
#include "jpeg/blocks.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/scan_data.h"
#include "jpeg/seek_index.h"
#include "jpeg/walk.h"

namespace stoker::jpeg {

// Bands that are decoded from a file, from the checkpoints of its index on.
class IndexedBands : public Bands {
 public:
  IndexedBands(const Header& header, const Kernels& kernels, SeekIndex& index)
      : Bands(header, kernels), index_(index) {}

  // Call this after the header has changed. All three functions throw Declined for an invalid file.
  virtual void prepare() = 0;

  // These two fill in the index, once that has been laid out, by going through the whole file. One
  // box can be opened and read in between, and it is decoded in that same pass.
  virtual void start_index() = 0;
  virtual void finish_index() = 0;

 protected:
  ~IndexedBands() = default;

  SeekIndex& index_;
};

// Some MCUs of one row, from a checkpoint on: a stream of bits that depends on no other.
struct Segment {
  Bytes coded;  // up to the next checkpoint at or after its end
  int first_bit;
  int first_mcu;  // in the picture
  int mcus;
  int first_block;  // in the band
};

// Cuts each band of a sequential file into segments, which are decoded in lockstep.
class SequentialBands final : public IndexedBands {
 public:
  SequentialBands(const Header& header, const Kernels& kernels, SeekIndex& index)
      : IndexedBands(header, kernels, index), walk_(header, tables_, kernels, index) {}

  void prepare() override;
  void start_index() override { walk_.start(); }
  void finish_index() override { walk_.finish(); }

 private:
  Range widened(Range wanted) const override;
  void fill(Range rows) override;

  size_t cut_into_segments(Range rows);
  void add_up_dc(Range rows) const;

  HuffmanTables tables_;
  Walk walk_;
  std::vector<Segment> segments_;
  Buffer<uint8_t> bits_;
};

// Reads all the scans of a progressive file side by side, so that the picture is never held whole.
class ProgressiveBands final : public IndexedBands {
 public:
  using IndexedBands::IndexedBands;

  void prepare() override;
  void start_index() override { indexed_rows_ = 0; }
  void finish_index() override;

 private:
  Range widened(Range wanted) const override;
  void fill(Range rows) override;

  std::span<ScanReader> readers() { return std::span(readers_).first(header_.scans.size()); }
  void index_through(int row, Range wanted, int16_t* blocks);
  void seek(int row);
  void decode_row(int number, int mcus, Range wanted, int16_t* blocks);

  std::vector<ScanReader> readers_;
  Buffer<uint64_t> nonzero_;
  int indexed_rows_ = 0;
};

}  // namespace stoker::jpeg
