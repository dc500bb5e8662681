#include "jpeg/scan_data.h"

#include <algorithm>
#include <cstring>

#include "jpeg/huffman_tables.h"

namespace stoker::jpeg {
namespace {

constexpr int kFirstRestart = 0xD0;
constexpr int kLastMarker = 0xD9;  // the end of the image

// Copies up to the next 0xFF and drops that much from `coded`. Returns false if no byte follows the
// 0xFF.
bool copy_plain_bytes(Bytes& coded, uint8_t*& to) {
  const auto* found = static_cast<const uint8_t*>(std::memchr(coded.data(), 0xFF, coded.size()));
  const size_t count = found ? found - coded.data() : coded.size();
  std::memcpy(to, coded.data(), count);
  to += count;
  coded = coded.subspan(count);
  return coded.size() >= 2;
}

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

uint8_t* unstuff(Bytes coded, uint8_t* to) {
  for (; copy_plain_bytes(coded, to); coded = coded.subspan(2)) {
    *to = 0xFF;
    to += coded[1] == 0;
  }
  return to;
}

Bytes ScanData::read(Bytes coded) {
  constexpr size_t kPadding = (HuffmanTables::kRunBlocks + 1) * kMaxBlockBytes;
  uint8_t* const start = bytes.reserve(coded.size() + kPadding);
  uint8_t* to = start;
  restarts.clear();
  removed.clear();
  for (; copy_plain_bytes(coded, to); coded = coded.subspan(2)) {
    const auto at = static_cast<uint32_t>(to - start);
    if (coded[1] == 0) {
      *to++ = 0xFF;
      removed.push_back(at + 1);
    } else if (coded[1] == kFirstRestart + restarts.size() % 8) {
      restarts.push_back(at);
      removed.insert(removed.end(), 2, at);
    } else {
      break;
    }
  }
  size = to - start;
  std::memset(to, 0, kPadding);
  return coded;
}

}  // namespace stoker::jpeg
