#include "cache/cache_store.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <map>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace stoker {
namespace {

// A record usually follows the drop of its old version, whose gap is then at the head of the list.
constexpr int kGapsSearched = 32;
constexpr uint64_t kNumbersSearched = 16;
constexpr std::chrono::milliseconds kLockPatience{250};

}  // namespace

CacheStore::Reading::Reading(Reading&& other) noexcept
    : copy_(std::move(other.copy_)),
      mapping_(std::move(other.mapping_)),
      pinned_in_(std::exchange(other.pinned_in_, nullptr)),
      number_(other.number_) {}

// A forked child destroys its copies of the parent's readings, whose pins are not its own.
CacheStore::Reading::~Reading() {
  if (pinned_in_ && pinned_in_->process_ == getpid()) release();
}

void CacheStore::Reading::release() {
  if (pinned_in_) std::exchange(pinned_in_, nullptr)->unpin(number_);
}

CacheStore::CacheStore(Settings settings) : settings_(settings), process_(getpid()) {}

uint64_t CacheStore::slot_offset(uint64_t number) const {
  if (number >= settings_.numbers) throw std::out_of_range("the cache has no such sample");
  return kTable + number * kSlotBytes;
}

int64_t CacheStore::number_for(uint64_t hash, uint64_t tag) {
  for (uint64_t i = 0; i < std::min(kNumbersSearched, settings_.numbers); ++i) {
    const uint64_t number = (hash + i) % settings_.numbers;
    if (read_tag(number).value_or(tag) == tag) return number;
  }
  return -1;
}

bool CacheStore::fits(const Header& header, uint64_t bytes) const {
  return header.records < settings_.max_records && header.used_bytes() + bytes <= room() &&
         (header.refused_bytes == 0 || bytes < header.refused_bytes);
}

bool CacheStore::is_fragmented(const Header& header) const {
  return std::min(header.free_bytes, header.dropped_bytes) > room() / 8;
}

uint64_t CacheStore::allocate(Header& header, uint64_t bytes) {
  uint64_t offset = take_gap(header, bytes);
  if (offset == 0 && header.extent + bytes <= room())
    offset = first_record() + std::exchange(header.extent, header.extent + bytes);
  if (offset == 0) {
    header.refused_bytes = bytes;
  } else {
    ++header.records;
  }
  return offset;
}

// The record takes the end of the first gap that is large enough.
uint64_t CacheStore::take_gap(Header& header, uint64_t bytes) {
  const uint64_t end = first_record() + header.extent;
  uint64_t previous = 0, offset = header.first_gap;
  for (int i = 0; i < kGapsSearched && offset >= first_record() && offset < end; ++i) {
    const Gap gap = read_gap(offset);
    if (gap.bytes > std::min(end - offset, header.free_bytes)) break;  // The file is damaged.
    if (gap.bytes < bytes) {
      previous = std::exchange(offset, gap.next);
      continue;
    }
    if (gap.bytes > bytes) {
      write_gap(offset, {gap.bytes - bytes, gap.next});
    } else if (previous != 0) {
      write_gap(previous, {read_gap(previous).bytes, gap.next});
    } else {
      header.first_gap = gap.next;
    }
    header.free_bytes -= bytes;
    return offset + gap.bytes - bytes;
  }
  return 0;
}

// With the offset 0, the bytes are counted as free, but are only regained by emptying the store.
void CacheStore::deallocate(Header& header, uint64_t offset, uint64_t bytes) {
  bytes = std::min(bytes, header.used_bytes());
  if (offset != 0) write_gap(offset, {bytes, std::exchange(header.first_gap, offset)});
  header.records -= header.records > 0;
  header.free_bytes += bytes;
  header.dropped_bytes += bytes;
  header.refused_bytes = 0;
}

void CacheStore::merge_gaps(Header& header) {
  std::map<uint64_t, uint64_t> by_offset;
  for (uint64_t offset = std::exchange(header.first_gap, 0); offset != 0;) {
    const Gap gap = read_gap(offset);
    by_offset[std::exchange(offset, gap.next)] = gap.bytes;
  }
  struct Stretch {
    uint64_t offset, bytes;
  };
  std::vector<Stretch> merged;
  for (const auto& [offset, bytes] : by_offset) {
    if (!merged.empty() && merged.back().offset + merged.back().bytes == offset) {
      merged.back().bytes += bytes;
    } else {
      merged.push_back({offset, bytes});
    }
  }
  std::ranges::sort(merged, {}, &Stretch::bytes);  // The largest ends up at the head.
  for (const auto [offset, bytes] : merged) {
    if (offset + bytes == first_record() + header.extent) {
      header.extent -= bytes;
      header.free_bytes -= bytes;
    } else {
      write_gap(offset, {bytes, std::exchange(header.first_gap, offset)});
    }
  }
  header.dropped_bytes = header.refused_bytes = 0;
}

bool CacheStore::wait_for_lock(const std::function<bool()>& try_lock) {
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  for (int tries = 0; !try_lock(); ++tries) {
    if (tries < 8) {
      std::this_thread::yield();
    } else if (!lock_is_stuck_ && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else {
      lock_is_stuck_ = true;
      return false;
    }
  }
  lock_is_stuck_ = false;
  return true;
}

void CacheStore::stop() {
  error_ = errno;
  stopped_ = true;
}

std::string CacheStore::problem() const {
  return stopped_ ? std::generic_category().message(error_) : "";
}

uint64_t CacheStore::total_size(std::span<const Bytes> parts) {
  uint64_t size = 0;
  for (const Bytes part : parts) size += part.size();
  return size;
}

}  // namespace stoker
