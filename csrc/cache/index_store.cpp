#include "cache/index_store.h"

#include <sys/file.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <system_error>

#include "cache/disk_budget.h"
#include "cache/seal.h"

namespace stoker {
namespace {

// The budget is checked this often. Writers that check at the same moment can overshoot by as much.
constexpr uint64_t kMaxAllowance = 16 << 20;

// The version covers this file's layout, the digest, and the checkpoints and their spacing.
constexpr char kSuffix[] = ".v1.index";

constexpr char kNoRoom[] = "the disk or the cache budget is full";

std::string last_error() { return std::generic_category().message(errno); }

uint64_t tag_of(Digest jpeg) { return jpeg.high >> 40; }

}  // namespace

IndexStore::IndexStore(const Kernels& kernels, const std::string& stem, uint64_t samples,
                       uint64_t budget)
    : kernels_(kernels),
      slots_(std::bit_ceil(std::max<uint64_t>(2 * samples, kBucketSlots))),
      path_(stem + "-" + std::to_string(slots_) + kSuffix),
      budget_(budget) {
  file_ = File(path_.c_str(), O_RDONLY);
  if (is_worn_out()) unlink(path_.c_str());
  open_for_writing();
  // The lock and the time tell make_room that the file is in use, and when it last was.
  flock(file_.descriptor(), LOCK_SH | LOCK_NB);
  futimens(file_.descriptor(), nullptr);
}

// A table that is meant to be half full at most, and is nearly full, holds mostly garbage or the
// indexes of files that have since changed. Starting afresh gets their space back.
bool IndexStore::is_worn_out() const {
  std::vector<Slot> sample(std::min<uint64_t>(slots_, 4096));
  if (!file_.read_at(0, sample.data(), sample.size() * sizeof(Slot))) return false;
  const size_t used = std::ranges::count_if(sample, [](Slot slot) { return slot.offset != 0; });
  return used > sample.size() * 3 / 4;
}

void IndexStore::open_for_writing() {
  std::error_code error;
  std::filesystem::create_directories(std::filesystem::path(path_).parent_path(), error);
  if (error) return give_up(error.message());
  if (budget_ <= table_bytes()) return give_up(kNoRoom);
  File writable(path_.c_str(), O_RDWR | O_CREAT);
  if (!writable) return give_up(last_error());
  file_ = std::move(writable);
  const auto status = file_.status();
  if (status && uint64_t(status->st_size) < table_bytes()) {
    if (!spend(table_bytes())) return give_up(kNoRoom);
    if (ftruncate(file_.descriptor(), table_bytes()) != 0) return give_up(last_error());
  }
  // A descriptor of its own, since Linux ignores pwrite's offset under O_APPEND.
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
    if (count == ssize_t(sizeof stored + index.size()) && stored == seal(kernels_, jpeg, index))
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

// The slot of a damaged record of this JPEG, else a free one, else any. The search starts at a
// place that depends on the JPEG, so that writers who meet in a bucket seldom take the same slot.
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
  Digest sealed = seal(kernels_, jpeg, index);
  const size_t size = sizeof sealed + index.size();
  if (!spend(size)) {
    give_up(kNoRoom);
    return std::nullopt;
  }
  const iovec parts[] = {{&sealed, sizeof sealed},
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
