#pragma once

#include <mutex>

#include "base/file.h"
#include "cache/shelf.h"
#include "simd/kernels.h"

namespace stoker {

// For a file on a disk, which may outlive the run. Each record is sealed with a hash and read with
// pread, so a kill, a power cut, damage and truncation all look the same: the record is missing.
class DiskShelf final : public Shelf {
 public:
  // Starts the file afresh if it is another's, over budget or worn out. Throws std::system_error
  // if it cannot be opened; that it cannot be written is only a `problem`.
  DiskShelf(const Kernels& kernels, const std::string& path, Settings settings);

  bool holds(uint64_t number) const override { return offset_of(number) != 0; }
  Bytes find(uint64_t number, Buffer<uint8_t>& scratch) override;
  void put(uint64_t number, std::span<const Bytes> parts) override;
  void drop(uint64_t number) override;
  Header header() const override;
  std::string problem() const override;

 private:
  struct Label {
    uint64_t size = 0;
    Digest seal;
  };
  class Lock;

  uint64_t offset_of(uint64_t number) const;
  Label label_at(uint64_t offset) const;
  Digest seal(uint64_t number, Bytes record) const;
  bool is_usable(const Header& found) const;
  bool start_afresh();
  void give_up();
  void drop_if_at(uint64_t number, uint64_t offset);

  const Kernels& kernels_;
  File file_;
  mutable std::mutex mutex_;
  std::string problem_;
};

}  // namespace stoker
