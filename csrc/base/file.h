#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <utility>

#include "base/random.h"

namespace stoker {

// Returns true if all `size` bytes were read.
inline bool read_at(int descriptor, uint64_t offset, void* to, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        pread(descriptor, static_cast<char*>(to) + done, size - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

// Returns the version of a file. This is the one definition of "still the same file", for
// containers and for every cache, in Python too. No program can set the change time, so a rewrite
// is noticed even if the size and the modification time are put back. The device is left out,
// since its number differs between hosts and boots. The result is odd, and positive as an int64_t.
inline uint64_t file_version(uint64_t inode, int64_t size, int64_t modified_ns,
                             int64_t changed_ns) {
  return make_key({inode, uint64_t(size), uint64_t(modified_ns), uint64_t(changed_ns)}) >> 1 | 1;
}

// An open file descriptor, or none. After a failure, errno says why.
class File {
 public:
  File() = default;
  // It does not block, so a pipe under an image's name cannot hang a thread. A new file is private.
  File(const char* path, int flags)
      : descriptor_(open(path, flags | O_CLOEXEC | O_NONBLOCK, 0600)) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (*this) close(descriptor_);
  }

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  std::optional<struct stat> status() const {
    struct stat status;
    if (fstat(descriptor_, &status) != 0) return std::nullopt;
    return status;
  }

  bool read_at(uint64_t offset, void* to, size_t size) const {
    return stoker::read_at(descriptor_, offset, to, size);
  }

  bool write_at(uint64_t offset, const void* from, size_t size) const {
    for (size_t done = 0; done < size;) {
      const ssize_t count =
          pwrite(descriptor_, static_cast<const char*>(from) + done, size - done, offset + done);
      if (count < 0 && errno != EINTR) return false;
      if (count > 0) done += count;
    }
    return true;
  }

 private:
  int descriptor_ = -1;
};

}  // namespace stoker
