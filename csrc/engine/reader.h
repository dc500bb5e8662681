#pragma once

#include <optional>
#include <string>

#include "base/buffer.h"
#include "base/file.h"

namespace stoker {

// An image file in memory, with what its container has to say about it.
struct Encoded {
  Bytes file;
  Bytes sealed_index{};
  std::optional<uint32_t> checksum{};
};

// Where in a container an image is. sources/spans.py has the same fields.
struct Span {
  enum Framing : int64_t {
    kBare,       // The image comes first. Anything after it is its sealed index.
    kZipMember,  // It follows a local header, uncompressed.
  };

  int64_t offset = 0;
  int64_t length = -1;  // to read; negative if the whole file is the image
  int64_t size = 0;     // of the image
  int64_t checksum = -1;
  Framing framing = kBare;
  int64_t stamp = 0;  // the container's size plus its modification time; 0 to take any
};

// One thread's reading of files. A container stays open from one sample to the next, since on a
// network file system opening it is a round trip.
class Reader {
 public:
  explicit Reader(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // Nothing on any failure: Python reads the sample again, and says what is wrong.
  // `version` is set to the `version_of` the file.
  std::optional<Encoded> read(const std::string& path, const Span& span, uint64_t& version);

 private:
  std::optional<Encoded> read_whole(const File& file, uint64_t& version);
  std::optional<Encoded> read_span(const Span& span, uint64_t& version);

  int64_t max_bytes_;  // of a record
  Buffer<uint8_t> buffer_;
  File container_;
  std::string container_path_;
};

// Never 0. It changes when the file is written to, replaced or removed.
uint64_t version_of(const std::string& path);
constexpr uint64_t kUnreadable = 2;  // No file that is there has this version.

}  // namespace stoker
