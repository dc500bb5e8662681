#include "cache/disk_shelf.h"

#include <sys/file.h>

#include <cstring>
#include <system_error>
#include <vector>

#include "base/random.h"

namespace stoker {

// Among threads and among processes. The system lets go of it when a process is killed.
class DiskShelf::Lock {
 public:
  explicit Lock(const DiskShelf& shelf)
      : threads_(shelf.mutex_), descriptor_(shelf.file_.descriptor()) {
    while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
  }
  ~Lock() { flock(descriptor_, LOCK_UN); }

 private:
  std::lock_guard<std::mutex> threads_;
  int descriptor_;
};

DiskShelf::DiskShelf(const Kernels& kernels, const std::string& path, Settings settings)
    : Shelf(settings), kernels_(kernels), file_(path.c_str(), O_RDWR) {
  if (!file_) throw std::system_error(errno, std::generic_category());
  const Lock lock(*this);
  if (!is_usable(header()) && !start_afresh()) give_up();
}

// Under the lock, after a write has failed.
void DiskShelf::give_up() {
  problem_ = std::generic_category().message(errno);
  stopped_ = true;
}

// Where many files have changed, starting again gets the room of their old records back.
bool DiskShelf::is_usable(const Header& found) const {
  const auto status = file_.status();
  return found.token == settings_.token && found.bytes <= room() &&
         found.records <= settings_.max_records && found.dropped_bytes <= found.bytes / 4 &&
         status && uint64_t(status->st_size) >= first_record() + found.bytes;
}

bool DiskShelf::start_afresh() {
  const Header empty{settings_.token};
  return ftruncate(file_.descriptor(), 0) == 0 &&
         ftruncate(file_.descriptor(), first_record()) == 0 &&
         file_.write_at(0, &empty, sizeof empty);
}

Shelf::Header DiskShelf::header() const {
  Header found;
  return file_.read_at(0, &found, sizeof found) ? found : Header{};
}

uint64_t DiskShelf::offset_of(uint64_t number) const {
  if (number >= settings_.numbers) throw std::out_of_range("the cache has no such sample");
  uint64_t offset;
  return file_.read_at(slot_offset(number), &offset, sizeof offset) ? offset : 0;
}

// Its size is 0 unless the file is long enough for the record.
DiskShelf::Label DiskShelf::label_at(uint64_t offset) const {
  Label label;
  const auto status = file_.status();
  if (!status || !file_.read_at(offset, &label, sizeof label)) return {};
  return label.size <= status->st_size - offset - sizeof label ? label : Label{};
}

Digest DiskShelf::seal(uint64_t number, Bytes record) const {
  const Digest own = kernels_.digest(record);
  return {make_key({settings_.token, number, own.low}), own.high};
}

Bytes DiskShelf::find(uint64_t number, Buffer<uint8_t>& scratch) {
  const uint64_t offset = offset_of(number);
  if (offset == 0) return {};
  const Label label = label_at(offset);
  const Bytes record(scratch.reserve(label.size), label.size);
  if (file_.read_at(offset + sizeof label, scratch.data(), label.size) &&
      label.seal == seal(number, record))
    return record;
  drop_if_at(number, offset);
  return {};
}

void DiskShelf::put(uint64_t number, std::span<const Bytes> parts) {
  const uint64_t bytes = sizeof(Label) + total_size(parts);
  if (!has_room(bytes)) return;
  std::vector<uint8_t> whole(sizeof(Label));
  whole.reserve(bytes);
  for (const Bytes part : parts) whole.insert(whole.end(), part.begin(), part.end());
  const Label label{bytes - sizeof label, seal(number, Bytes(whole).subspan(sizeof label))};
  std::memcpy(whole.data(), &label, sizeof label);

  const Lock lock(*this);
  if (stopped_ || (header().token != settings_.token && !start_afresh())) return;
  Header used = header();
  if (holds(number) || !fits(used, bytes)) return;
  const uint64_t offset = first_record() + std::exchange(used.bytes, used.bytes + bytes);
  ++used.records;
  // In this order, a kill leaves nothing that points at half a record.
  if (!file_.write_at(offset, whole.data(), bytes) || !file_.write_at(0, &used, sizeof used) ||
      !file_.write_at(slot_offset(number), &offset, sizeof offset))
    give_up();
}

void DiskShelf::drop(uint64_t number) { drop_if_at(number, offset_of(number)); }

void DiskShelf::drop_if_at(uint64_t number, uint64_t offset) {
  const Lock lock(*this);
  Header used = header();
  if (offset == 0 || offset_of(number) != offset) return;
  if (used.records > 0) {
    // A damaged record's own size cannot be trusted.
    used.dropped_bytes += (used.bytes - used.dropped_bytes) / used.records--;
    file_.write_at(0, &used, sizeof used);
  }
  const uint64_t none = 0;
  file_.write_at(slot_offset(number), &none, sizeof none);
}

std::string DiskShelf::problem() const {
  const std::lock_guard lock(mutex_);
  return problem_;
}

}  // namespace stoker
