#include "jpeg/scan_data.h"

#include <algorithm>
#include <cstring>

namespace stoker::jpeg {
namespace {

constexpr int kFirstRestart = 0xD0;
constexpr int kLastMarker = 0xD9;  // the end of the image

}  // namespace

size_t coded_length(Bytes rest) {
  for (size_t at = 0; at + 1 < rest.size(); at += 2) {
    const void* found = std::memchr(&rest[at], 0xFF, rest.size() - at - 1);
    if (!found) break;
    at = static_cast<const uint8_t*>(found) - rest.data();
    if (rest[at + 1] != 0 && (rest[at + 1] & ~7) != kFirstRestart) return at;
  }
  throw Declined{"truncated JPEG"};
}

void check_end_of_image(Bytes rest) {
  const auto marker = std::ranges::find_if(rest, [](int byte) { return byte != 0xFF; });
  if (marker == rest.end()) throw Declined{"truncated JPEG"};
  if (*marker != kLastMarker) throw Declined{"unexpected marker in the JPEG scan"};
}

uint8_t* copy_coded_bytes(const Kernels& kernels, Bytes coded, size_t count, uint8_t* to) {
  for (size_t read = 0; read < count;) {
    const Unstuffed part = kernels.unstuff(coded.subspan(read), count - read, to, nullptr);
    read += part.read + 2;
    to = part.end;
  }
  return to;
}

Bytes ScanData::read(const Kernels& kernels, Bytes coded, int spare_blocks) {
  uint8_t* to = bytes.reserve(coded.size() + spare_blocks * kMaxBlockBytes);
  restarts.clear();
  removed.start = to;
  removed.places.clear();
  for (;; coded = coded.subspan(2)) {
    const Unstuffed part = kernels.unstuff(coded, coded.size(), to, &removed);
    coded = coded.subspan(part.read);
    to = part.end;
    size = to - removed.start;
    if (coded.size() < 2 || coded[1] != kFirstRestart + restarts.size() % 8) break;
    restarts.push_back(static_cast<uint32_t>(size));
    removed.places.insert(removed.places.end(), 2, restarts.back());
  }
  std::memset(to, 0, kMaxBlockBytes);
  return coded;
}

}  // namespace stoker::jpeg
