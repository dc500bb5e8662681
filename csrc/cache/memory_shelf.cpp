#include "cache/memory_shelf.h"

#include <sys/mman.h>

#include <cstring>
#include <stdexcept>
#include <system_error>

#include "base/file.h"

namespace stoker {
namespace {

// What a slot holds while its record is being written. Any offset is larger.
constexpr uint64_t kClaimed = 1;

// A record starts with its size.
constexpr uint64_t kSizeBytes = sizeof(uint64_t);

// Not every standard library has std::atomic_ref yet.
uint64_t load(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
void store(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
bool replace(uint64_t* word, uint64_t expected, uint64_t value) {
  return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
}

// Returns what the word was, or nothing if the sum would be over the limit.
std::optional<uint64_t> add_within(uint64_t* word, uint64_t amount, uint64_t limit) {
  for (uint64_t before; (before = load(word)) + amount <= limit;) {
    if (replace(word, before, before + amount)) return before;
  }
  return std::nullopt;
}

void count_one_less(uint64_t* word) { __atomic_fetch_sub(word, 1, __ATOMIC_ACQ_REL); }

// A crop touches a hundred small pages, and finding them takes a third of its time.
constexpr uint64_t kHugePage = 2 << 20;

// At an address that huge pages can have.
void* map_aligned(int descriptor, size_t bytes) {
  const size_t whole = round_up<size_t>(bytes, kHugePage) + kHugePage;
  void* const room = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return room;
  void* const start = reinterpret_cast<void*>(round_up<uintptr_t>(uintptr_t(room), kHugePage));
  munmap(room, whole);
  // Only a hint, since another thread may have taken the room meanwhile.
  return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

// Most systems give shared memory huge pages only on this request, which is new in Linux 6.1.
void make_huge([[maybe_unused]] uint8_t* page) {
#if defined(__linux__)
  constexpr int kPopulate = 22, kCollapse = 25;
  if (madvise(page, 1, kPopulate) == 0) madvise(page, kHugePage, kCollapse);
#endif
}

uint8_t* map_file(const std::string& path, size_t bytes) {
  const File file(path.c_str(), O_RDWR);
  const auto status = file ? file.status() : std::nullopt;
  void* memory = MAP_FAILED;
  if (status && (status->st_size > 0 || ftruncate(file.descriptor(), bytes) == 0)) {
    if (status->st_size > 0 && size_t(status->st_size) != bytes)
      throw std::runtime_error("its memory has gone to another cache");
    memory = map_aligned(file.descriptor(), bytes);
  }
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTDUMP);
#endif
  return static_cast<uint8_t*>(memory);
}

}  // namespace

MemoryShelf::MemoryShelf(const std::string& path, Settings settings)
    : Shelf(settings),
      mapped_bytes_(first_record() + room() + kMaxVector),
      memory_(map_file(path, mapped_bytes_)) {
  if (replace(&shared().token, 0, settings.token) || shared().token == settings.token) return;
  munmap(memory_, mapped_bytes_);
  throw std::runtime_error("its memory has gone to another cache");
}

MemoryShelf::~MemoryShelf() { munmap(memory_, mapped_bytes_); }

uint64_t* MemoryShelf::slot(uint64_t number) const {
  if (number >= settings_.numbers) throw std::out_of_range("the cache has no such sample");
  return reinterpret_cast<uint64_t*>(memory_ + slot_offset(number));
}

bool MemoryShelf::holds(uint64_t number) const { return load(slot(number)) > kClaimed; }

Bytes MemoryShelf::find(uint64_t number, Buffer<uint8_t>&) {
  const uint64_t offset = load(slot(number));
  if (offset <= kClaimed) return {};
  uint64_t size;
  std::memcpy(&size, memory_ + offset, kSizeBytes);
  return {memory_ + offset + kSizeBytes, size};
}

void MemoryShelf::put(uint64_t number, std::span<const Bytes> parts) {
  const uint64_t size = total_size(parts);
  if (!has_room(size) || !replace(slot(number), 0, kClaimed)) return;
  const uint64_t offset = reserve(round_up<uint64_t>(kSizeBytes + size, kCacheLine));
  if (offset != 0) {
    prepare_pages(offset, offset + kSizeBytes + size);
    std::memcpy(memory_ + offset, &size, kSizeBytes);
    uint8_t* to = memory_ + offset + kSizeBytes;
    for (const Bytes part : parts) to = std::ranges::copy(part, to).out;
  }
  store(slot(number), offset);
}

// Each page is made huge by whoever first writes into the one before, while it is still empty.
void MemoryShelf::prepare_pages(uint64_t begin, uint64_t end) const {
  for (uint64_t page = round_up(begin, kHugePage); page < end; page += kHugePage) {
    if (page + 2 * kHugePage <= mapped_bytes_) make_huge(memory_ + page + kHugePage);
  }
}

// The offset of that many bytes; 0 if there is no room.
uint64_t MemoryShelf::reserve(uint64_t bytes) {
  if (!add_within(&shared().records, 1, settings_.max_records)) return 0;
  if (const auto used = add_within(&shared().bytes, bytes, room())) return first_record() + *used;
  count_one_less(&shared().records);
  return 0;
}

void MemoryShelf::drop(uint64_t number) {
  const uint64_t offset = load(slot(number));
  if (offset > kClaimed && replace(slot(number), offset, 0)) count_one_less(&shared().records);
}

Shelf::Header MemoryShelf::header() const {
  return {settings_.token, load(&shared().bytes), load(&shared().records)};
}

}  // namespace stoker
