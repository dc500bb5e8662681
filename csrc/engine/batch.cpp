#include "engine/batch.h"

#include <stdexcept>

#include "base/file.h"
#include "base/random.h"

namespace stoker {
namespace {

constexpr uint64_t kUnreadable = 2;

// The change time moves even when a file is rewritten with its old size and modification time.
uint64_t stamp_of(const struct stat& status) {
#if defined(__APPLE__)
  const timespec changed = status.st_ctimespec;
#else
  const timespec changed = status.st_ctim;
#endif
  return make_key({uint64_t(status.st_ino), uint64_t(status.st_size), uint64_t(changed.tv_sec),
                   uint64_t(changed.tv_nsec)}) |
         1;
}

}  // namespace

Batch::Batch(Plan plan, SampleKey first, std::vector<std::string> paths, std::span<uint8_t> output)
    : plan_(std::move(plan)),
      first_(first),
      paths_(std::move(paths)),
      output_(output),
      loose_(output.empty() ? size() : 0),
      stamps_(size()) {}

std::optional<Bytes> Batch::read(size_t slot, Buffer<uint8_t>& buffer) {
  if (paths_[slot].empty()) return std::nullopt;
  const File file(paths_[slot].c_str(), O_RDONLY);
  const auto status = file.status();
  stamps_[slot] = status ? stamp_of(*status) : kUnreadable;
  if (!status || !S_ISREG(status->st_mode)) return std::nullopt;
  const size_t size = status->st_size;
  if (!file.read_at(0, buffer.reserve(size), size)) return std::nullopt;
  return Bytes(buffer.data(), size);
}

void Batch::write(size_t slot, Image image, const Kernels& kernels) {
  const size_t bytes = plan_.output.image_bytes(image.size);
  if (output_.empty()) {
    loose_[slot] = {image.size, std::unique_ptr<uint8_t[]>(new uint8_t[bytes])};
    return kernels.write_output(image, plan_.output, loose_[slot].data.get());
  }
  if (bytes * size() != output_.size()) throw std::logic_error("a sample does not fit its batch");
  kernels.write_output(image, plan_.output, &output_[slot * bytes]);
}

bool Batch::is_stale() const {
  for (size_t slot = 0; slot < size(); ++slot) {
    const uint64_t stamp = stamps_[slot];
    struct stat status;
    if (stamp != 0 && (stat(paths_[slot].c_str(), &status) != 0 || stamp_of(status) != stamp))
      return true;
  }
  return false;
}

}  // namespace stoker
