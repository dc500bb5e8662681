#include "cache/disk_store.h"

#include <sys/file.h>

#include <cstring>
#include <system_error>
#include <vector>

#include "base/random.h"

namespace stoker {

// Excludes other threads, and other processes if it can. If the file system has no flock, or the
// holder is a stopped process, the work goes on without it, since a race only loses records.
class DiskStore::Lock {
 public:
  explicit Lock(DiskStore& store) : threads_(store.mutex_), descriptor_(store.file_.descriptor()) {
    store.wait_for_lock(
        [&] { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; });
  }
  ~Lock() { flock(descriptor_, LOCK_UN); }

 private:
  std::lock_guard<std::mutex> threads_;
  int descriptor_;
};

DiskStore::DiskStore(const Kernels& kernels, const std::string& path, Settings settings)
    : CacheStore(settings), kernels_(kernels), file_(path.c_str(), O_RDWR) {
  if (!file_) throw std::system_error(errno, std::generic_category());
  const Lock lock(*this);
  if (!is_valid(header())) clear();
}

bool DiskStore::is_valid(const Header& found) const {
  constexpr uint64_t kPetabyte = uint64_t{1} << 50;
  return found.token == settings_.token && found.free_bytes <= found.extent &&
         found.extent < kPetabyte && found.records <= found.extent / kCacheLine;
}

void DiskStore::clear() {
  if (ftruncate(file_.descriptor(), 0) != 0 || ftruncate(file_.descriptor(), first_record()) != 0)
    return stop();
  write_header({settings_.token});
}

CacheStore::Header DiskStore::header() const {
  Header found;
  return file_.read_at(0, &found, sizeof found) ? found : Header{};
}

void DiskStore::write_header(const Header& header) {
  if (!file_.write_at(0, &header, sizeof header)) stop();
}

CacheStore::Gap DiskStore::read_gap(uint64_t offset) {
  Gap gap;
  return file_.read_at(offset, &gap, sizeof gap) ? gap : Gap{};
}

void DiskStore::write_gap(uint64_t offset, Gap gap) { file_.write_at(offset, &gap, sizeof gap); }

DiskStore::Slot DiskStore::read_slot(uint64_t number) const {
  Slot slot;
  return file_.read_at(slot_offset(number), &slot, sizeof slot) ? slot : Slot{};
}

std::optional<uint64_t> DiskStore::read_tag(uint64_t number) {
  uint64_t tag;
  const Slot slot = read_slot(number);
  if (slot.offset == 0 || !file_.read_at(slot.offset, &tag, sizeof tag)) return std::nullopt;
  return tag;
}

Digest DiskStore::checksum(uint64_t number, Bytes record) const {
  const Digest own = kernels_.digest(record);
  return {make_key({settings_.token, number, own.low}), own.high};
}

Bytes DiskStore::find(uint64_t number, Reading& reading) {
  const Slot slot = read_slot(number);
  if (slot.offset == 0) return {};
  // A damaged slot must not claim more memory than the file has bytes.
  if (const auto status = file_.status(); status && slot.size < uint64_t(status->st_size)) {
    uint8_t* const copy = reading.copy_.reserve(slot.size + sizeof(Digest));
    if (file_.read_at(slot.offset, copy, slot.size + sizeof(Digest))) {
      const Digest expected = checksum(number, {copy, slot.size});
      if (std::memcmp(copy + slot.size, &expected, sizeof expected) == 0) return {copy, slot.size};
    }
  }
  remove(number, slot, true);
  return {};
}

void DiskStore::put(uint64_t number, std::span<const Bytes> parts) {
  Slot slot{0, total_size(parts)};
  if (!has_room(slot.bytes()) || holds(number)) return;
  std::vector<uint8_t> record;
  record.reserve(slot.bytes());
  for (const Bytes part : parts) record.insert(record.end(), part.begin(), part.end());
  const Digest sum = checksum(number, record);
  record.resize(slot.size + sizeof sum);
  std::memcpy(&record[slot.size], &sum, sizeof sum);

  if ((slot.offset = reserve(slot.bytes())) == 0) return;
  // The slot is written last, so a kill leaves nothing that points at half a record.
  const bool is_written = file_.write_at(slot.offset, record.data(), record.size());
  if (!is_written) stop();
  const Lock lock(*this);
  if (is_written && !holds(number) && file_.write_at(slot_offset(number), &slot, sizeof slot))
    return;
  Header used = header();
  deallocate(used, is_written ? slot.offset : 0, slot.bytes());
  write_header(used);
}

uint64_t DiskStore::reserve(uint64_t bytes) {
  const Lock lock(*this);
  if (!is_valid(header())) clear();
  Header used = header();
  if (!fits(used, bytes)) return 0;
  uint64_t offset = allocate(used, bytes);
  if (offset == 0 && is_fragmented(used)) {
    clear();
    offset = allocate(used = {settings_.token}, bytes);
  }
  write_header(used);
  return offset;
}

void DiskStore::drop(uint64_t number) { remove(number, read_slot(number), false); }

// A damaged record's place is not used again, since another record may be what overlaps it.
void DiskStore::remove(uint64_t number, Slot slot, bool is_damaged) {
  const Lock lock(*this);
  if (slot.offset == 0 || read_slot(number).offset != slot.offset) return;
  const Slot empty;
  file_.write_at(slot_offset(number), &empty, sizeof empty);
  Header used = header();
  const bool is_inside = slot.offset >= first_record() && slot.size < used.extent &&
                         slot.offset - first_record() <= used.extent - slot.size;
  deallocate(used, is_inside && !is_damaged ? slot.offset : 0, slot.bytes());
  write_header(used);
}

}  // namespace stoker
