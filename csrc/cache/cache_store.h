#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/buffer.h"

namespace stoker {

// Holds at most one record for each numbered sample, in a file that threads and processes share.
//
// A full store keeps what it has. Under a shuffle, the least recently used sample is as likely to
// come next as any other, so evicting it would only lose a hit.
//
// The file is a Header, a table with a slot for each number, and then the records. A dropped record
// leaves a gap, which later records fill. If much of the store has become gaps that are too small,
// it is emptied.
class CacheStore {
 public:
  struct Settings {
    uint64_t token;  // tells this cache from any other, and from other versions of the layout
    uint64_t numbers;
    uint64_t max_bytes;  // of the whole file
    uint64_t max_records;
  };

  struct Header {
    uint64_t token = 0;
    uint64_t records = 0;
    uint64_t extent = 0;         // from the start of the first record to the end of the last
    uint64_t free_bytes = 0;     // within the extent
    uint64_t first_gap = 0;      // the offset of the head of the list of gaps, or 0
    uint64_t dropped_bytes = 0;  // since the store was last emptied
    uint64_t refused_bytes = 0;  // No gap has this many bytes. It is 0 if that is not known.

    uint64_t used_bytes() const { return extent - free_bytes; }
  };

  // Keeps the record that `find` has returned readable, until it is released or used for the next.
  // It belongs to one thread and one store, and must not outlive the store.
  class Reading {
   public:
    Reading() = default;
    Reading(Reading&& other) noexcept;
    ~Reading();

    void release();

   private:
    friend class DiskStore;
    friend class MemoryStore;

    Buffer<uint8_t> copy_;
    std::shared_ptr<const std::span<uint8_t>> mapping_;
    CacheStore* pinned_in_ = nullptr;
    uint64_t number_ = 0;
  };

  explicit CacheStore(Settings settings);
  virtual ~CacheStore() = default;

  virtual bool holds(uint64_t number) const = 0;
  // Returns the record, or an empty span. It may be read up to one vector past its end.
  virtual Bytes find(uint64_t number, Reading& reading) = 0;
  // Joins the parts into the number's record, unless it has one or there is no room.
  virtual void put(uint64_t number, std::span<const Bytes> parts) = 0;
  // Removes the record. Its room is used again once no Reading has it.
  virtual void drop(uint64_t number) = 0;
  virtual Header header() const = 0;

  // For records that start with a tag and are found by their content: returns the number of the
  // record with this tag, or else a free number for it, or -1. The search starts at `hash`.
  int64_t number_for(uint64_t hash, uint64_t tag);

  bool has_room(uint64_t bytes) const { return !stopped_ && fits(header(), bytes); }
  // Says why the store stopped taking records before it was full. It is empty if that is not so.
  std::string problem() const;

 protected:
  // A free stretch of the file starts with this.
  struct Gap {
    uint64_t bytes = 0;
    uint64_t next = 0;
  };

  static constexpr uint64_t kTable = 2 * kCacheLine;
  static constexpr uint64_t kSlotBytes = 2 * sizeof(uint64_t);

  // Returns the first word of a record, unchecked, or nothing if there is no record.
  virtual std::optional<uint64_t> read_tag(uint64_t number) = 0;
  virtual Gap read_gap(uint64_t offset) = 0;
  virtual void write_gap(uint64_t offset, Gap gap) = 0;
  virtual void unpin(uint64_t /*number*/) {}

  // Throws std::out_of_range for a number that the store does not have.
  uint64_t slot_offset(uint64_t number) const;
  uint64_t first_record() const {
    return round_up<uint64_t>(kTable + settings_.numbers * kSlotBytes, kCacheLine);
  }
  // The table is sparse, so one that would crowd out the records is not counted in full.
  uint64_t room() const {
    return settings_.max_bytes - std::min(first_record(), settings_.max_bytes / 2);
  }
  bool fits(const Header& header, uint64_t bytes) const;
  bool is_fragmented(const Header& header) const;

  // These change the header and the list of gaps, so the caller holds the store's lock. Sizes are
  // multiples of kCacheLine. `allocate` returns the record's offset, or 0 if nothing has room.
  uint64_t allocate(Header& header, uint64_t bytes);
  void deallocate(Header& header, uint64_t offset, uint64_t bytes);
  void merge_gaps(Header& header);

  // Calls `try_lock` until it succeeds, but only briefly, since the holder may be a stopped
  // process. After one failure it does not wait again until it has had the lock.
  bool wait_for_lock(const std::function<bool()>& try_lock);
  // Takes no more records, and reports errno as the problem.
  void stop();

  static uint64_t total_size(std::span<const Bytes> parts);

  const Settings settings_;

 private:
  uint64_t take_gap(Header& header, uint64_t bytes);

  const int process_;
  std::atomic<bool> stopped_ = false;
  std::atomic<int> error_ = 0;
  std::atomic<bool> lock_is_stuck_ = false;
};

}  // namespace stoker
