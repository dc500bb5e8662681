#pragma once

#include <mutex>

#include "base/file.h"
#include "cache/cache_store.h"

namespace stoker {

// A store in a file that lives in memory and has no name.
//
// The file is mapped, so a hit needs no system call, copy or lock. A reader pins the record by
// counting itself in its slot, and the last to leave a dropped record frees it. The file and the
// mapping grow with the records, so a small cache takes little address space.
class MemoryStore final : public CacheStore {
 public:
  // Sets the file up if it is empty. Throws std::runtime_error.
  MemoryStore(const std::string& path, Settings settings);

  bool holds(uint64_t number) const override;
  Bytes find(uint64_t number, Reading& reading) override;
  void put(uint64_t number, std::span<const Bytes> parts) override;
  void drop(uint64_t number) override;
  Header header() const override;

 private:
  // The start of the file, which is unmapped when its last user lets go of it.
  using Mapping = std::shared_ptr<const std::span<uint8_t>>;
  class Lock;

  std::optional<uint64_t> read_tag(uint64_t number) override;
  Gap read_gap(uint64_t offset) override;
  void write_gap(uint64_t offset, Gap gap) override;
  void unpin(uint64_t number) override;

  uint64_t* word_at(uint64_t offset) const;
  uint64_t capacity() const { return first_record() + room() + kMaxVector; }
  Mapping mapping_up_to(uint64_t end);
  bool grow_file(uint64_t end);
  void write_header(const Header& header);
  uint64_t reserve(uint64_t bytes);
  void free_record(uint64_t number);
  void clear();

  File file_;
  std::mutex mutex_;  // guards `largest_`
  Mapping largest_;
  Mapping table_;  // the first mapping, which has the header and the slots
};

}  // namespace stoker
