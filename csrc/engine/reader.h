#pragma once

#include <optional>
#include <string>

#include "base/buffer.h"
#include "base/file.h"
#include "base/inflater.h"
#include "codecs/decoder.h"

namespace stoker {

// The place of an image in a container. _sources/containers/spans.py has the same fields.
struct Span {
  enum Framing : int64_t {
    kBare,                 // The image comes first. Anything after it is its seek index.
    kZipMember,            // It follows a local header, uncompressed.
    kCompressedZipMember,  // The core reads it only if it is deflated and not encrypted.
  };

  int64_t offset = 0;
  int64_t length = -1;  // to read; negative if the whole file is the image
  int64_t size = 0;     // of the image
  int64_t checksum = -1;
  Framing framing = kBare;
  // If it is positive, it is the `file_version` that the file must have. If it is negative, it is
  // the key of a checksummed file. With 0, the file is read as it is.
  int64_t stamp = 0;
};

// Reads files for one thread. A container stays open from one sample to the next, since on a
// network file system opening it is a round trip.
class Reader {
 public:
  explicit Reader(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // Returns nothing on any failure. Python then reads the sample, and repairs or reports the fault.
  // `version` is set to the `version_of` the file.
  std::optional<Encoded> read(const std::string& path, const Span& span, uint64_t& version);

 private:
  std::optional<Bytes> read_bytes(const File& file, const Span& span, uint64_t& version);
  std::optional<Encoded> unframed(Bytes bytes, const Span& span);
  Bytes inflated_member(Bytes member, int64_t size);

  int64_t max_bytes_;  // of a record
  Buffer<uint8_t> buffer_, inflated_;
  Inflater inflater_;
  File container_;
  std::string container_path_;
};

// Returns the version that caches keep a file's sample under: its `file_version`, or kUnreadable.
// It is never 0.
uint64_t version_of(const std::string& path);
constexpr uint64_t kUnreadable = 2;  // No existing file has this version.

}  // namespace stoker
