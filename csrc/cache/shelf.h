#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <string>

#include "base/buffer.h"

namespace stoker {

// Holds one record for each of some numbered samples, in a file that threads and processes share.
//
// Once full it keeps what it has: under a shuffle, the sample used longest ago is no less likely to
// come next than any other, and evicting it would cost the hit.
//
// The file is a Header, a table with each number's offset, and then the records.
class Shelf {
 public:
  struct Settings {
    uint64_t token;  // tells this cache from any other, and from other versions of the layout
    uint64_t numbers;
    uint64_t max_bytes;  // of the whole file
    uint64_t max_records;
  };

  struct Header {
    uint64_t token = 0;
    uint64_t bytes = 0;  // of the records
    uint64_t records = 0;
    uint64_t dropped_bytes = 0;
  };

  explicit Shelf(Settings settings) : settings_(settings) {}
  virtual ~Shelf() = default;

  virtual bool holds(uint64_t number) const = 0;
  // Empty if there is none. The record may be in `scratch`, and may be read a vector past its end.
  virtual Bytes find(uint64_t number, Buffer<uint8_t>& scratch) = 0;
  // Joins the parts into the number's record, unless it has one or there is no room.
  virtual void put(uint64_t number, std::span<const Bytes> parts) = 0;
  // Its room is not used again.
  virtual void drop(uint64_t number) = 0;

  virtual Header header() const = 0;
  // Why it has stopped taking records before it was full; empty if it has not.
  virtual std::string problem() const { return {}; }

  bool has_room(uint64_t bytes) const { return !stopped_ && fits(header(), bytes); }

 protected:
  static constexpr uint64_t kTable = kCacheLine;

  static uint64_t slot_offset(uint64_t number) { return kTable + number * sizeof(uint64_t); }
  uint64_t first_record() const {
    return round_up<uint64_t>(slot_offset(settings_.numbers), kCacheLine);
  }

  // The table is sparse, so one that would crowd the records out is not counted in full.
  uint64_t room() const {
    return settings_.max_bytes - std::min(first_record(), settings_.max_bytes / 2);
  }
  bool fits(const Header& used, uint64_t bytes) const {
    return used.records < settings_.max_records && used.bytes + bytes <= room();
  }

  static uint64_t total_size(std::span<const Bytes> parts) {
    uint64_t size = 0;
    for (const Bytes part : parts) size += part.size();
    return size;
  }

  const Settings settings_;
  std::atomic<bool> stopped_ = false;  // by a problem
};

}  // namespace stoker
