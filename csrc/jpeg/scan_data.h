#pragma once

#include <vector>

#include "base/buffer.h"
#include "jpeg/header.h"

namespace stoker::jpeg {

// The most that a decoder can read for one block, whatever the bits are: 64 symbols of 31 bits.
constexpr size_t kMaxBlockBytes = 256;

// Copies coded bytes, leaving out the zero stuffed after each 0xFF and any restart markers.
// Returns the end of the copy.
uint8_t* unstuff(Bytes coded, uint8_t* to);

// Returns how many bytes come before the first marker that is not a restart. Throws Declined if
// none does.
size_t coded_length(Bytes rest);

// Throws Declined unless the image ends with the first marker.
void check_end_of_image(Bytes rest);

// A whole scan as one plain stream of bits.
struct ScanData {
  // Returns the rest of `coded`, from the first marker that is not the restart which is due.
  Bytes read(Bytes coded);

  Buffer<uint8_t> bytes;  // followed by zeros, enough for one more run of blocks
  size_t size = 0;
  std::vector<uint32_t> restarts;  // where in `bytes` each interval after the first starts
  std::vector<uint32_t> removed;   // for each byte left out, where in `bytes` it would have been
};

}  // namespace stoker::jpeg
