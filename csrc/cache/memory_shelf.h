#pragma once

#include "cache/shelf.h"

namespace stoker {

// For a file that lives in memory and has no name. It is mapped, so a hit is neither a system call
// nor a copy, and it needs no lock.
class MemoryShelf final : public Shelf {
 public:
  // Sets the file up if it is empty. Throws std::system_error.
  MemoryShelf(const std::string& path, Settings settings);
  MemoryShelf(const MemoryShelf&) = delete;
  ~MemoryShelf() override;

  bool holds(uint64_t number) const override;
  Bytes find(uint64_t number, Buffer<uint8_t>&) override;
  void put(uint64_t number, std::span<const Bytes> parts) override;
  void drop(uint64_t number) override;
  Header header() const override;

 private:
  uint64_t* slot(uint64_t number) const;
  Header& shared() const { return *reinterpret_cast<Header*>(memory_); }
  void prepare_pages(uint64_t begin, uint64_t end) const;
  uint64_t reserve(uint64_t bytes);

  size_t mapped_bytes_;
  uint8_t* memory_;
};

}  // namespace stoker
