#pragma once

#include <vector>

#include "jpeg/scan_data.h"
#include "jpeg/seek_index.h"
#include "jpeg/streams.h"

namespace stoker::jpeg {

// Decodes a stretch of a scan that has no index yet, as many streams at once.
//
// Without an index there is only one stream. But a decoder that starts at a wrong bit soon falls
// into step with the right one. So streams start all over the stretch, and each goes on until it
// arrives at a bit at which a later one has started an MCU.
//
// A record says only what follows if an MCU starts at its bit. That is true even where the stream
// was out of step, and the walk uses only the records that it arrives at, so no result is a guess.
class Speculation {
 public:
  // MCUs that one stream has decoded one after the other.
  struct Record {
    uint32_t bit, end_bit;
    int first_block;
    int mcus;
    bool ends_soundly;
  };

  Speculation(const Header& header, const HuffmanTables& tables, const Kernels& kernels,
              const ScanData& scan)
      : header_(header), tables_(tables), kernels_(kernels), scan_(scan) {}

  // Decodes from `begin`, where MCU number `mcu` starts, to `end` or a little further. Returns
  // false if that needed too much memory, in which case it has left gaps. Unless it `guesses`,
  // streams start only at `begin` and at restarts.
  bool decode(uint32_t begin, uint32_t end, int mcu, bool guesses);

  // Returns the rest of a record from the MCU that starts at `bit`. It has no MCUs if there is
  // none.
  Record find(uint32_t bit) const;

  const BlockMemory& memory() const { return memory_; }
  int blocks_used() const { return blocks_used_; }

  // The most blocks in a record.
  static constexpr int kRunBlocks = 120;
  // The DC difference in a note that has not been written, since the block before was too long.
  static constexpr int16_t kNoNote = INT16_MIN;

  // For `decode_streams`.
  struct Stream {
    Run run;
    int task;
  };
  bool start(Stream& stream);
  bool go_on(Stream& stream, uint32_t bit, int places_left);

 private:
  // The work of one stream.
  struct Task {
    uint32_t begin;
    uint32_t goal;   // where the next task begins
    uint32_t limit;  // the next restart, or the end of the stretch
    int mcus_left;   // before the restart, or INT32_MAX if `begin` is a guess
    int first_record = -1, last_record = -1;
  };

  void add_tasks(uint32_t begin, uint32_t end, uint32_t share, int mcus);
  bool start_run(Stream& stream, uint32_t bit, uint32_t bits_per_mcu);
  Record find_in(const Task& task, uint32_t bit) const;

  const Header& header_;
  const HuffmanTables& tables_;
  const Kernels& kernels_;
  const ScanData& scan_;

  std::vector<Task> tasks_;
  int unstarted_ = 0;
  std::vector<Record> records_;
  std::vector<int> next_records_;  // of the same task, or -1
  BlockMemory memory_;
  int blocks_used_ = 0;
  bool is_full_ = false;
};

// The first read of a sequential file: one pass over the whole scan that checks it, writes the
// checkpoints, and gives the coefficients on the way. It holds one stretch of the scan at a time,
// which for all but large pictures is the whole of it.
//
// It throws Declined at anything that libjpeg would have to repair, since we do not copy its
// repairs.
class Walk {
 public:
  Walk(const Header& header, const HuffmanTables& tables, const Kernels& kernels, SeekIndex& index)
      : header_(header),
        kernels_(kernels),
        index_(index),
        speculation_(header, tables, kernels, scan_) {}

  void start();
  void finish();
  void forget() { first_held_ = INT32_MAX; }

  // Whether this MCU is held or still to come. MCUs are numbered through the whole picture.
  bool can_give(int mcu) const { return mcu >= first_held_; }
  // Copies the blocks of some such MCUs.
  void copy(int first, int count, int16_t* to);

 private:
  // All that has been checked lies before this.
  struct Position {
    int mcu = 0;
    uint32_t bit = 0;
    std::array<int, kMaxComponents> dc{};
    size_t restarts = 0;
    size_t checkpoints = 0;
    int checkpoint_mcu = 0;     // of the next one
    int checkpoint_column = 0;  // the same
    size_t removed = 0;         // bytes of the file, before the last checkpoint
  };

  // MCUs whose blocks follow each other in the memory. Their notes have the DC values.
  struct Piece {
    int end_mcu;
    int end_block;
  };

  int all_mcus() const { return header_.mcus.width * header_.mcus.height; }
  void decode_stretch();
  void advance();
  void take(Speculation::Record record, Position& at);
  void write_checkpoint(Position& at);

  const Header& header_;
  const Kernels& kernels_;
  SeekIndex& index_;
  ScanData scan_;
  Speculation speculation_;
  Position at_;
  uint64_t stretch_bits_ = 0;  // of the next one
  int first_held_ = INT32_MAX;
  std::vector<Piece> pieces_;
};

}  // namespace stoker::jpeg
