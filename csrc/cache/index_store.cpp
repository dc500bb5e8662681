#include "cache/index_store.h"

#include <sys/file.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <ctime>
#include <filesystem>
#include <system_error>

#include "cache/checksums.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// This much is left free for the user's checkpoints. _storage/cache/folder.py has the same rule.
constexpr uint64_t kReservedDisk = uint64_t{1} << 30;

// The budget is checked this often. Writers that check at the same moment can overshoot by as much.
constexpr uint64_t kMaxAllowance = 16 << 20;

// The version covers this file's layout, the digest, and the checkpoints and their spacing.
constexpr char kSuffix[] = ".v1.index";

constexpr char kNoRoom[] = "the disk or the cache budget is full";

std::string last_error() { return std::generic_category().message(errno); }

uint64_t tag_of(Digest jpeg) { return jpeg.high >> 40; }

// Loaders hold a shared lock on their file. Without flock, only its age can tell that it is unused.
bool remove_if_unused(const fs::path& path) {
  const File file(path.c_str(), O_RDWR);
  if (!file) return false;
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    constexpr time_t kMonth = 31 * 24 * 60 * 60;
    if (errno == EWOULDBLOCK) return false;
    const auto status = file.status();
    if (!status || time(nullptr) - status->st_mtime < kMonth) return false;
  }
  return unlink(path.c_str()) == 0;
}

uint64_t spare_disk(const fs::path& folder) {
  std::error_code unknown;  // The space then reads as the largest number.
  const fs::space_info disk = fs::space(folder, unknown);
  const uint64_t reserved = std::min<uint64_t>(kReservedDisk, disk.capacity / 20);
  return disk.available - std::min<uint64_t>(disk.available, reserved);
}

// Returns how many more bytes `file` may take, at most `wanted`, within the budget of its folder
// and the disk's reserve. It makes room by deleting the least recently used of the other indexes.
uint64_t make_room(const fs::path& file, uint64_t wanted, uint64_t budget) {
  if (wanted > budget) return 0;
  struct IndexFile {
    fs::file_time_type used;
    uint64_t size;
    fs::path path;
  };
  std::vector<IndexFile> files;
  uint64_t total = 0;
  std::error_code listing, gone;
  for (fs::directory_iterator entry(file.parent_path(), listing), end; !listing && entry != end;
       entry.increment(listing)) {
    if (entry->path().extension() != file.extension()) continue;
    const uint64_t size = entry->file_size(gone);
    if (gone) continue;
    files.push_back({entry->last_write_time(gone), size, entry->path()});
    total += size;
  }
  std::ranges::sort(files, {}, &IndexFile::used);
  const auto room = [&] {
    return std::min({wanted, spare_disk(file.parent_path()), budget - std::min(budget, total)});
  };
  for (const IndexFile& other : files) {
    if (room() == wanted) break;
    if (other.path != file && remove_if_unused(other.path)) total -= other.size;
  }
  return room();
}

}  // namespace

IndexStore::IndexStore(const Kernels& kernels, const std::string& stem, uint64_t samples,
                       uint64_t budget)
    : kernels_(kernels),
      slots_(std::bit_ceil(std::max<uint64_t>(2 * samples, kBucketSlots))),
      path_(stem + "-" + std::to_string(slots_) + kSuffix),
      budget_(budget) {
  file_ = File(path_.c_str(), O_RDONLY);
  if (is_mostly_dead()) remove_if_unused(path_);
  open_for_writing();
  // The lock and the time tell make_room that the file is in use, and when it last was.
  flock(file_.descriptor(), LOCK_SH | LOCK_NB);
  futimens(file_.descriptor(), nullptr);
}

// A table that is meant to be half full at most, and is nearly full, holds mostly garbage or the
// indexes of files that have since changed. Starting afresh gets their space back.
bool IndexStore::is_mostly_dead() const {
  std::vector<Slot> sample(std::min<uint64_t>(slots_, 4096));
  if (!file_.read_at(0, sample.data(), sample.size() * sizeof(Slot))) return false;
  const size_t used = std::ranges::count_if(sample, [](Slot slot) { return slot.offset != 0; });
  return used > sample.size() * 3 / 4;
}

void IndexStore::open_for_writing() {
  std::error_code error;
  fs::create_directories(fs::path(path_).parent_path(), error);
  if (error) return give_up(error.message());
  if (budget_ <= table_bytes()) return give_up(kNoRoom);
  File writable(path_.c_str(), O_RDWR | O_CREAT);
  if (!writable) return give_up(last_error());
  file_ = std::move(writable);
  const auto status = file_.status();
  if (status && (status->st_mode & 0777) != 0600) fchmod(file_.descriptor(), 0600);
  if (status && uint64_t(status->st_size) < table_bytes()) {
    if (!spend(table_bytes())) return give_up(kNoRoom);
    if (ftruncate(file_.descriptor(), table_bytes()) != 0) return give_up(last_error());
  }
  // Appending needs its own descriptor, since Linux ignores pwrite's offset under O_APPEND.
  appender_ = File(path_.c_str(), O_WRONLY | O_APPEND);
  if (!appender_) give_up(last_error());
}

uint64_t IndexStore::bucket_offset(Digest jpeg) const {
  return jpeg.low % (slots_ / kBucketSlots) * sizeof(Bucket);
}

bool IndexStore::load(Digest jpeg, std::span<uint8_t> index) const {
  Bucket bucket;
  if (!file_.read_at(bucket_offset(jpeg), &bucket, sizeof bucket)) return false;
  for (const Slot slot : bucket) {
    if (slot.offset == 0 || slot.tag != tag_of(jpeg)) continue;
    Digest stored;
    const iovec parts[] = {{&stored, sizeof stored}, {index.data(), index.size()}};
    const ssize_t count = preadv(file_.descriptor(), parts, 2, slot.offset);
    if (count == ssize_t(sizeof stored + index.size()) &&
        stored == index_checksum(kernels_, jpeg, index))
      return true;
  }
  return false;
}

void IndexStore::save(Digest jpeg, Bytes index) {
  const std::lock_guard lock(mutex_);
  if (!appender_) return;
  // Another job may have been indexing the same file.
  std::vector<uint8_t> theirs(index.size());
  if (load(jpeg, theirs)) return;

  const std::optional<uint64_t> offset = append(jpeg, index);
  Bucket bucket;
  if (!offset || !file_.read_at(bucket_offset(jpeg), &bucket, sizeof bucket)) return;
  const Slot slot{*offset, tag_of(jpeg)};
  const uint64_t at = bucket_offset(jpeg) + choose_slot(bucket, jpeg) * sizeof slot;
  if (pwrite(file_.descriptor(), &slot, sizeof slot, at) < 0) give_up(last_error());
}

// Returns the slot of a damaged record of this JPEG, or else a free one, or else any. The search
// starts at a place that depends on the JPEG, so concurrent writers seldom take the same slot.
size_t IndexStore::choose_slot(const Bucket& bucket, Digest jpeg) const {
  size_t chosen = jpeg.high % kBucketSlots;
  for (size_t i = 0; i < kBucketSlots; ++i) {
    const size_t at = (jpeg.high + i) % kBucketSlots;
    if (bucket[at].offset != 0 && bucket[at].tag == tag_of(jpeg)) return at;
    if (bucket[at].offset == 0 && bucket[chosen].offset != 0) chosen = at;
  }
  return chosen;
}

std::optional<uint64_t> IndexStore::append(Digest jpeg, Bytes index) {
  Digest checksum = index_checksum(kernels_, jpeg, index);
  const size_t size = sizeof checksum + index.size();
  if (!spend(size)) {
    give_up(kNoRoom);
    return std::nullopt;
  }
  const iovec parts[] = {{&checksum, sizeof checksum},
                         {const_cast<uint8_t*>(index.data()), index.size()}};
  const ssize_t count = writev(appender_.descriptor(), parts, 2);
  if (count != ssize_t(size)) {
    give_up(count < 0 ? last_error() : kNoRoom);
    return std::nullopt;
  }
  const off_t end = lseek(appender_.descriptor(), 0, SEEK_CUR);
  if (end < off_t(table_bytes() + size)) {
    give_up("the file was cut short while in use");
    return std::nullopt;
  }
  return end - size;
}

bool IndexStore::spend(uint64_t bytes) {
  if (allowance_ < bytes) {
    allowance_ = make_room(path_, std::max(bytes, std::min(kMaxAllowance, budget_ / 64)), budget_);
  }
  if (allowance_ < bytes) return false;
  allowance_ -= bytes;
  return true;
}

void IndexStore::give_up(const std::string& why) {
  problem_ = why;
  appender_ = {};
}

std::string IndexStore::problem() const {
  const std::lock_guard lock(mutex_);
  return problem_;
}

}  // namespace stoker
