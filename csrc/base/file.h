#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <span>
#include <utility>

namespace stoker {

// An open file descriptor, or none. On failure errno says why.
class File {
 public:
  File() = default;
  // Not blocking, so that a pipe under an image's name cannot hang a thread.
  File(const char* path, int flags)
      : descriptor_(open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666)) {}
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

  // True if all `size` bytes were read.
  bool read_at(uint64_t offset, void* to, size_t size) const {
    for (size_t done = 0; done < size;) {
      const ssize_t count =
          pread(descriptor_, static_cast<char*>(to) + done, size - done, offset + done);
      if (count == 0 || (count < 0 && errno != EINTR)) return false;
      if (count > 0) done += count;
    }
    return true;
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
