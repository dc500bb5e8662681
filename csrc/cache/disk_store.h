#pragma once

#include <mutex>

#include "base/file.h"
#include "cache/cache_store.h"
#include "simd/kernels.h"

namespace stoker {

// A store in a file on a disk, which may outlive the run.
//
// Each record has a checksum and is read with pread. So a kill, a power cut, damage, truncation and
// a race between processes all have the same effect: the record is missing.
class DiskStore final : public CacheStore {
 public:
  // Empties the file if it belongs to another cache or its header is damaged. Throws
  // std::system_error if it cannot be opened. A file that cannot be written is only a `problem`.
  DiskStore(const Kernels& kernels, const std::string& path, Settings settings);

  bool holds(uint64_t number) const override { return read_slot(number).offset != 0; }
  Bytes find(uint64_t number, Reading& reading) override;
  void put(uint64_t number, std::span<const Bytes> parts) override;
  void drop(uint64_t number) override;
  Header header() const override;

 private:
  struct Slot {
    uint64_t offset = 0;  // 0 if there is no record
    uint64_t size = 0;    // without the checksum, which follows the record

    uint64_t bytes() const { return round_up<uint64_t>(size + sizeof(Digest), kCacheLine); }
  };
  class Lock;

  std::optional<uint64_t> read_tag(uint64_t number) override;
  Gap read_gap(uint64_t offset) override;
  void write_gap(uint64_t offset, Gap gap) override;

  Slot read_slot(uint64_t number) const;
  Digest checksum(uint64_t number, Bytes record) const;
  bool is_valid(const Header& found) const;
  uint64_t reserve(uint64_t bytes);
  void remove(uint64_t number, Slot slot, bool is_damaged);
  void write_header(const Header& header);
  void clear();

  const Kernels& kernels_;
  File file_;
  std::mutex mutex_;
};

}  // namespace stoker
