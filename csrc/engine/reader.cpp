#include "engine/reader.h"

#include <cstring>

#include "base/random.h"

namespace stoker {
namespace {

constexpr size_t kZipHeaderBytes = 30;

#if defined(__APPLE__)
timespec changed_at(const struct stat& status) { return status.st_ctimespec; }
timespec modified_at(const struct stat& status) { return status.st_mtimespec; }
#else
timespec changed_at(const struct stat& status) { return status.st_ctim; }
timespec modified_at(const struct stat& status) { return status.st_mtim; }
#endif

// The change time moves even when a file is rewritten with its old size and modification time.
uint64_t version_of(const struct stat& status) {
  const timespec changed = changed_at(status);
  return make_key({uint64_t(status.st_ino), uint64_t(status.st_size), uint64_t(changed.tv_sec),
                   uint64_t(changed.tv_nsec)}) |
         1;
}

int64_t stamp_of(const struct stat& status) {
  const timespec modified = modified_at(status);
  return (uint64_t(modified.tv_sec) * 1'000'000'000 + modified.tv_nsec + status.st_size) &
         INT64_MAX;
}

bool holds(const struct stat& status, const Span& span) {
  return (span.stamp == 0 || span.stamp == stamp_of(status)) && span.offset >= 0 &&
         span.length <= status.st_size - span.offset;
}

Bytes after_zip_header(Bytes member) {
  if (member.size() < kZipHeaderBytes || std::memcmp(member.data(), "PK\3\4", 4) != 0) return {};
  const size_t name = member[26] | member[27] << 8, extra = member[28] | member[29] << 8;
  return member.subspan(std::min(member.size(), kZipHeaderBytes + name + extra));
}

std::optional<Encoded> unframed(Bytes bytes, const Span& span) {
  if (span.framing == Span::kZipMember) bytes = after_zip_header(bytes);
  if (size_t(span.size) > bytes.size()) return std::nullopt;
  Encoded encoded{bytes.first(span.size)};
  if (span.framing == Span::kBare) encoded.sealed_index = bytes.subspan(span.size);
  if (span.checksum >= 0) encoded.checksum = span.checksum;
  return encoded;
}

}  // namespace

std::optional<Encoded> Reader::read(const std::string& path, const Span& span, uint64_t& version) {
  version = kUnreadable;
  if (span.length < 0) return read_whole(File(path.c_str(), O_RDONLY), version);
  if (!container_ || path != container_path_) {
    container_ = File(path.c_str(), O_RDONLY);
    container_path_ = path;
  }
  const std::optional<Encoded> encoded = read_span(span, version);
  if (!encoded) container_ = {};  // The descriptor may have gone stale.
  return encoded;
}

std::optional<Encoded> Reader::read_whole(const File& file, uint64_t& version) {
  const auto status = file.status();
  if (!status) return std::nullopt;
  version = version_of(*status);
  const size_t size = status->st_size;
  if (!S_ISREG(status->st_mode) || status->st_size > max_bytes_) return std::nullopt;
  if (!file.read_at(0, buffer_.reserve(size), size)) return std::nullopt;
  return Encoded{Bytes(buffer_.data(), size)};
}

std::optional<Encoded> Reader::read_span(const Span& span, uint64_t& version) {
  const auto status = container_.status();
  if (!status || !holds(*status, span) || span.length > max_bytes_) return std::nullopt;
  version = version_of(*status);
  if (!container_.read_at(span.offset, buffer_.reserve(span.length), span.length))
    return std::nullopt;
  return unframed(Bytes(buffer_.data(), span.length), span);
}

uint64_t version_of(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? version_of(status) : kUnreadable;
}

}  // namespace stoker
