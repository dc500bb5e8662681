#include "engine/reader.h"

#include <cstring>
#include <ctime>

#include "cache/checksums.h"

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

int64_t in_nanoseconds(timespec time) {
  return uint64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
}

uint64_t exact_version(const struct stat& status) {
  return file_version(status.st_ino, status.st_size, in_nanoseconds(modified_at(status)),
                      in_nanoseconds(changed_at(status)));
}

// Where times are whole seconds, a file that has just changed can change again without a trace.
// Until that is over it has a provisional version, so what is cached meanwhile is made again.
uint64_t version_of(const struct stat& status) {
  const timespec changed = changed_at(status);
  const bool is_provisional = changed.tv_nsec == 0 && time(nullptr) < changed.tv_sec + 2;
  return exact_version(status) ^ (is_provisional ? 2 : 0);
}

Bytes after_zip_header(Bytes member) {
  if (member.size() < kZipHeaderBytes || std::memcmp(member.data(), "PK\3\4", 4) != 0) return {};
  const size_t name = member[26] | member[27] << 8, extra = member[28] | member[29] << 8;
  return member.subspan(std::min(member.size(), kZipHeaderBytes + name + extra));
}

}  // namespace

std::optional<Encoded> Reader::read(const std::string& path, const Span& span, uint64_t& version) {
  version = kUnreadable;
  if (span.length < 0) {
    const std::optional<Bytes> bytes = read_bytes(File(path.c_str(), O_RDONLY), span, version);
    return bytes ? std::optional(Encoded{*bytes}) : std::nullopt;
  }
  if (!container_ || path != container_path_) {
    container_ = File(path.c_str(), O_RDONLY);
    container_path_ = path;
  }
  const std::optional<Bytes> bytes = read_bytes(container_, span, version);
  if (!bytes) container_ = {};  // The descriptor may have gone stale.
  return bytes ? unframed(*bytes, span) : std::nullopt;
}

std::optional<Bytes> Reader::read_bytes(const File& file, const Span& span, uint64_t& version) {
  const auto status = file.status();
  if (!status) return std::nullopt;
  version = version_of(*status);
  const int64_t length = span.length < 0 ? status->st_size : span.length;
  if (!S_ISREG(status->st_mode) || length > max_bytes_ || span.offset < 0 ||
      length > status->st_size - span.offset)
    return std::nullopt;
  if (span.stamp < 0) {
    return read_checksummed(file.descriptor(), status->st_size, span.stamp, span.offset,
                            span.length, buffer_);
  }
  if (!file.read_at(span.offset, buffer_.reserve(length), length)) return std::nullopt;
  if (span.stamp > 0) {
    // A write sets the file's times first, so this also sees one that overlapped the read.
    const auto after = file.status();
    if (!after || uint64_t(span.stamp) != exact_version(*after)) return std::nullopt;
  }
  return Bytes(buffer_.data(), length);
}

std::optional<Encoded> Reader::unframed(Bytes bytes, const Span& span) {
  if (span.framing == Span::kZipMember) bytes = after_zip_header(bytes);
  if (span.framing == Span::kCompressedZipMember) bytes = inflated_member(bytes, span.size);
  if (size_t(span.size) > bytes.size()) return std::nullopt;
  Encoded encoded{bytes.first(span.size)};
  if (span.framing == Span::kBare) encoded.stored_index = bytes.subspan(span.size);
  if (span.checksum >= 0) encoded.checksum = span.checksum;
  return encoded;
}

// Returns no bytes on any failure.
Bytes Reader::inflated_member(Bytes member, int64_t size) {
  constexpr int kEncrypted = 1, kDeflated = 8;
  const Bytes stream = after_zip_header(member);
  if (stream.empty() || member[6] & kEncrypted || (member[8] | member[9] << 8) != kDeflated ||
      size > max_bytes_ || size_t(size) > stream.size() * Inflater::kBestRatio)
    return {};
  const std::span to(inflated_.reserve(size), size);
  return to.first(inflater_.inflate(Inflater::kRaw, stream, to).value_or(0));
}

uint64_t version_of(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? version_of(status) : kUnreadable;
}

}  // namespace stoker
