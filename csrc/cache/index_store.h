#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "simd/kernels.h"

namespace stoker {

// The seek indexes of one dataset, in one file that threads, ranks and jobs share without locks.
//
// The file is a hash table of offsets, then records that are only ever appended. An index is filed
// under the digest of its JPEG, with a checksum of both. So a changed image, a lost race, a
// torn write and a damaged file all look the same: the index is missing, and is made again.
//
//   table    2 to 4 slots for each sample, in buckets of 32. A slot is a record's 40-bit offset and
//            24 bits of the JPEG's digest.
//   record   the 16-byte checksum, and then the index as jpeg/seek_index.h describes it
//
// A file whose table is over three quarters full holds mostly dead records, and is started afresh
// once no job has it open.
//
// It is read with pread, not through a mapping. That costs two system calls an image, and in return
// a truncated file or a full disk cannot raise SIGBUS, and the index is no part of the process's
// resident memory.
class IndexStore {
 public:
  // The most bytes that a record and its share of the table take beyond the index itself.
  static constexpr size_t kOverhead = sizeof(Digest) + 4 * sizeof(uint64_t);

  // This never fails. A store that cannot be used finds and keeps nothing, and `problem` says why.
  // The file's name is `stem`, the size of its table and the version of its format.
  IndexStore(const Kernels& kernels, const std::string& stem, uint64_t samples, uint64_t budget);

  // Fills `index` and returns true if there is one of that size for the JPEG.
  bool load(Digest jpeg, std::span<uint8_t> index) const;
  void save(Digest jpeg, Bytes index);

  // Says why new indexes are not being kept. It is empty if they are.
  std::string problem() const;

 private:
  static constexpr size_t kBucketSlots = 32;

  struct Slot {
    uint64_t offset : 40;  // 0 if free
    uint64_t tag : 24;
  };
  using Bucket = std::array<Slot, kBucketSlots>;

  void open_for_writing();
  bool is_mostly_dead() const;
  uint64_t table_bytes() const { return slots_ * sizeof(Slot); }
  uint64_t bucket_offset(Digest jpeg) const;
  size_t choose_slot(const Bucket& bucket, Digest jpeg) const;
  bool spend(uint64_t bytes);
  std::optional<uint64_t> append(Digest jpeg, Bytes index);
  void give_up(const std::string& why);

  const Kernels& kernels_;
  uint64_t slots_;
  std::string path_;
  uint64_t budget_;
  File file_;

  mutable std::mutex mutex_;  // guards what follows
  File appender_;
  uint64_t allowance_ = 0;
  std::string problem_;
};

}  // namespace stoker
