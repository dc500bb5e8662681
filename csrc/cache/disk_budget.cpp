#include "cache/disk_budget.h"

#include <sys/file.h>

#include <algorithm>
#include <vector>

#include "base/file.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// Left free for the user's checkpoints, which matter more than an index.
constexpr uint64_t kReservedDisk = uint64_t{1} << 30;

struct IndexFile {
  fs::file_time_type used;
  uint64_t size;
  fs::path path;
};

std::vector<IndexFile> oldest_first(const fs::path& like) {
  std::vector<IndexFile> files;
  std::error_code listing, gone;
  for (fs::directory_iterator entry(like.parent_path(), listing), end; !listing && entry != end;
       entry.increment(listing)) {
    if (entry->path().extension() != like.extension()) continue;
    const uint64_t size = entry->file_size(gone);
    if (!gone) files.push_back({entry->last_write_time(gone), size, entry->path()});
  }
  std::ranges::sort(files, {}, &IndexFile::used);
  return files;
}

// Loaders hold a shared lock on their file.
bool remove_if_unused(const fs::path& path) {
  const File file(path.c_str(), O_RDWR);
  return file && flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0 && unlink(path.c_str()) == 0;
}

}  // namespace

uint64_t make_room(const fs::path& file, uint64_t wanted, uint64_t budget) {
  if (wanted > budget) return 0;
  const std::vector<IndexFile> files = oldest_first(file);
  uint64_t total = 0;
  for (const IndexFile& other : files) total += other.size;
  for (const IndexFile& other : files) {
    if (total + wanted <= budget) break;
    if (other.path != file && remove_if_unused(other.path)) total -= other.size;
  }
  std::error_code unknown;  // The space then reads as the largest number.
  const fs::space_info disk = fs::space(file.parent_path(), unknown);
  const uint64_t reserved = std::min<uint64_t>(kReservedDisk, disk.capacity / 20);
  const uint64_t spare = disk.available - std::min<uint64_t>(disk.available, reserved);
  return std::min({wanted, spare, budget - std::min(budget, total)});
}

}  // namespace stoker
