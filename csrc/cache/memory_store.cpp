#include "cache/memory_store.h"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace stoker {
namespace {

// Two words follow the Header.
constexpr uint64_t kLockWord = sizeof(CacheStore::Header);
constexpr uint64_t kFileSizeWord = kLockWord + sizeof(uint64_t);
using HeaderWords = std::array<uint64_t, sizeof(CacheStore::Header) / sizeof(uint64_t)>;

// A slot's first word is the record's offset in cache lines, the number of its readers, and two
// flags. Its second word is the record's size.
constexpr uint64_t kOneReader = uint64_t{1} << 40;
constexpr uint64_t kDropped = uint64_t{1} << 62;
constexpr uint64_t kBeingWritten = uint64_t{1} << 63;

uint64_t record_offset(uint64_t state) { return state % kOneReader * kCacheLine; }
bool has_readers(uint64_t state) { return state % kDropped >= kOneReader; }
bool is_readable(uint64_t state) { return state != 0 && state < kDropped; }

// Not every standard library has std::atomic_ref yet.
uint64_t load_word(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
void store_word(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
bool replace_word(uint64_t* word, uint64_t expected, uint64_t value) {
  return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
}

uint64_t whole_lines(uint64_t size) {
  return round_up<uint64_t>(std::max<uint64_t>(size, 1), kCacheLine);
}

// A crop touches a hundred small pages, and finding them takes a third of its time.
constexpr uint64_t kHugePage = 2 << 20;
// The file and its mapping reach this far past the last record, so that pages can be prepared.
constexpr uint64_t kLead = 3 * kHugePage;

// Maps the start of the file, at an address that huge pages can have.
void* map_aligned(int descriptor, size_t bytes) {
  const size_t whole = round_up<size_t>(bytes, kHugePage) + kHugePage;
  void* const room = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return room;
  void* const start = reinterpret_cast<void*>(round_up<uintptr_t>(uintptr_t(room), kHugePage));
  munmap(room, whole);
  // The address is only a hint, since another thread may have taken it meanwhile.
  void* const memory = mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
#ifdef MADV_HUGEPAGE
  if (memory == MAP_FAILED) return memory;
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTDUMP);
#endif
  return memory;
}

// Whoever first writes into a page makes the next one huge, while that is still empty. Most systems
// give shared memory huge pages only on this request, which is new in Linux 6.1.
void prepare_pages([[maybe_unused]] std::span<uint8_t> memory, [[maybe_unused]] uint64_t begin,
                   [[maybe_unused]] uint64_t end) {
#if defined(__linux__)
  constexpr int kPopulate = 22, kCollapse = 25;
  for (uint64_t page = round_up(begin, kHugePage); page < end; page += kHugePage) {
    if (page + 2 * kHugePage > memory.size()) return;
    uint8_t* const next = &memory[page + kHugePage];
    if (madvise(next, 1, kPopulate) == 0) madvise(next, kHugePage, kCollapse);
  }
#endif
}

}  // namespace

// Guards the header and the gaps among all threads and processes. It is false if its holder has
// been stopped or killed; records are then still found, but none is added or freed.
class MemoryStore::Lock {
 public:
  explicit Lock(MemoryStore& store)
      : word_(store.word_at(kLockWord)),
        is_held_(store.wait_for_lock([this] { return replace_word(word_, 0, 1); })) {}
  ~Lock() {
    if (is_held_) store_word(word_, 0);
  }

  explicit operator bool() const { return is_held_; }

 private:
  uint64_t* word_;
  bool is_held_;
};

MemoryStore::MemoryStore(const std::string& path, Settings settings)
    : CacheStore(settings), file_(path.c_str(), O_RDWR) {
  const auto status = file_ ? file_.status() : std::nullopt;
  if (!status || (status->st_size == 0 && ftruncate(file_.descriptor(), first_record()) != 0) ||
      !(table_ = mapping_up_to(first_record())))
    throw std::system_error(errno, std::generic_category());
  // A descriptor's number is used again, so the path may have come to mean another file.
  const bool is_ours = status->st_size == 0 ? replace_word(word_at(0), 0, settings.token)
                                            : uint64_t(status->st_size) >= first_record() &&
                                                  load_word(word_at(0)) == settings.token;
  if (!is_ours) throw std::runtime_error("the cache's memory now belongs to another cache");
}

uint64_t* MemoryStore::word_at(uint64_t offset) const {
  return reinterpret_cast<uint64_t*>(table_->data() + offset);
}

// Returns null if there is no address space for it.
MemoryStore::Mapping MemoryStore::mapping_up_to(uint64_t end) {
  const std::lock_guard lock(mutex_);
  const uint64_t mapped = largest_ ? largest_->size() : 0;
  if (std::min(end, capacity()) <= mapped) return largest_;
  const uint64_t bytes = std::min(std::max(end + kLead, 4 * mapped), capacity());
  void* const memory = map_aligned(file_.descriptor(), bytes);
  if (memory == MAP_FAILED) return nullptr;
  return largest_ = Mapping(new std::span(static_cast<uint8_t*>(memory), bytes),
                            [](const std::span<uint8_t>* span) {
                              munmap(span->data(), span->size());
                              delete span;
                            });
}

// The caller holds the lock, so the file never shrinks.
bool MemoryStore::grow_file(uint64_t end) {
  if (std::min(end, capacity()) <= load_word(word_at(kFileSizeWord))) return true;
  const uint64_t bytes = std::min(end + kLead, capacity());
  if (ftruncate(file_.descriptor(), bytes) != 0) return false;
  store_word(word_at(kFileSizeWord), bytes);
  return true;
}

CacheStore::Header MemoryStore::header() const {
  HeaderWords words;
  for (size_t i = 0; i < words.size(); ++i) words[i] = load_word(word_at(0) + i);
  Header found = std::bit_cast<Header>(words);
  found.free_bytes = std::min(found.free_bytes, found.extent);  // It may have been half written.
  return found;
}

void MemoryStore::write_header(const Header& header) {
  const auto words = std::bit_cast<HeaderWords>(header);
  for (size_t i = 0; i < words.size(); ++i) store_word(word_at(0) + i, words[i]);
}

// Whoever takes the lock to reach the gaps has mapped all records first.
CacheStore::Gap MemoryStore::read_gap(uint64_t offset) {
  Gap gap;
  std::memcpy(&gap, mapping_up_to(0)->data() + offset, sizeof gap);
  return gap;
}

void MemoryStore::write_gap(uint64_t offset, Gap gap) {
  std::memcpy(mapping_up_to(0)->data() + offset, &gap, sizeof gap);
}

bool MemoryStore::holds(uint64_t number) const {
  return is_readable(load_word(word_at(slot_offset(number))));
}

Bytes MemoryStore::find(uint64_t number, Reading& reading) {
  reading.release();
  uint64_t* const slot = word_at(slot_offset(number));
  uint64_t state;
  do {
    if (!is_readable(state = load_word(slot))) return {};
  } while (!replace_word(slot, state, state + kOneReader));
  reading.pinned_in_ = this;
  reading.number_ = number;
  const uint64_t offset = record_offset(state), size = load_word(slot + 1);
  if (const uint64_t end = offset + size + kMaxVector;
      !reading.mapping_ || reading.mapping_->size() < end)
    reading.mapping_ = mapping_up_to(end);
  return reading.mapping_ ? reading.mapping_->subspan(offset, size) : Bytes{};
}

std::optional<uint64_t> MemoryStore::read_tag(uint64_t number) {
  Reading reading;
  uint64_t tag;
  const Bytes record = find(number, reading);
  if (record.size() < sizeof tag) return std::nullopt;
  std::memcpy(&tag, record.data(), sizeof tag);
  return tag;
}

void MemoryStore::put(uint64_t number, std::span<const Bytes> parts) {
  uint64_t* const slot = word_at(slot_offset(number));
  const uint64_t size = total_size(parts), bytes = whole_lines(size);
  if (!has_room(bytes) || !replace_word(slot, 0, kBeingWritten)) return;
  uint64_t offset = reserve(bytes);
  if (const Header used = header(); offset == 0 && used.refused_bytes && is_fragmented(used)) {
    clear();
    offset = reserve(bytes);
  }
  if (offset != 0) {
    const Mapping mapping = mapping_up_to(0);
    prepare_pages(*mapping, offset, offset + bytes);
    uint8_t* to = mapping->data() + offset;
    for (const Bytes part : parts) to = std::ranges::copy(part, to).out;
    store_word(slot + 1, size);
  }
  store_word(slot, offset / kCacheLine);
}

// Returns the offset of that many mapped bytes, or 0 if there is no room.
uint64_t MemoryStore::reserve(uint64_t bytes) {
  const Lock lock(*this);
  Header used = header();
  if (!lock || !fits(used, bytes)) return 0;
  if (const uint64_t end = first_record() + used.extent + bytes + kLead;
      !grow_file(end) || !mapping_up_to(end)) {
    stop();
    return 0;
  }
  const uint64_t offset = allocate(used, bytes);
  write_header(used);
  return offset;
}

void MemoryStore::drop(uint64_t number) {
  uint64_t* const slot = word_at(slot_offset(number));
  uint64_t state;
  do {
    if (!is_readable(state = load_word(slot))) return;
  } while (!replace_word(slot, state, state | kDropped));
  if (!has_readers(state)) free_record(number);
}

void MemoryStore::unpin(uint64_t number) {
  const uint64_t state =
      __atomic_sub_fetch(word_at(slot_offset(number)), kOneReader, __ATOMIC_ACQ_REL);
  if ((state & kDropped) && !has_readers(state)) free_record(number);
}

void MemoryStore::free_record(uint64_t number) {
  uint64_t* const slot = word_at(slot_offset(number));
  const Lock lock(*this);
  if (Header used = header(); lock && mapping_up_to(first_record() + used.extent)) {
    deallocate(used, record_offset(load_word(slot)), whole_lines(load_word(slot + 1)));
    write_header(used);
  }
  store_word(slot, 0);
}

// Records that are being read stay where they are, between the merged gaps.
void MemoryStore::clear() {
  for (uint64_t number = 0; number < settings_.numbers; ++number) drop(number);
  const Lock lock(*this);
  if (Header used = header(); lock && mapping_up_to(first_record() + used.extent)) {
    merge_gaps(used);
    write_header(used);
  }
}

}  // namespace stoker
