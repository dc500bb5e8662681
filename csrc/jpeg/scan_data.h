#pragma once

#include <vector>

#include "base/buffer.h"
#include "jpeg/header.h"
#include "simd/kernels.h"

namespace stoker::jpeg {

// The most that a decoder can read for one block, whatever the bits are: 64 symbols of 31 bits.
constexpr size_t kMaxBlockBytes = 256;

// How far the kernel that leaves out stuffed zeros has got.
struct Unstuffed {
  size_t read;
  uint8_t* end;
};

// For each byte that was left out, where after `start` it would have been.
struct StuffedBytes {
  const uint8_t* start = nullptr;
  std::vector<uint32_t> places;
};

// Copies the first `count` coded bytes, leaving out the zero stuffed after each 0xFF and any
// restart markers. It may copy up to kMaxVector more. Returns the end of the copy.
uint8_t* copy_coded_bytes(const Kernels& kernels, Bytes coded, size_t count, uint8_t* to);

// Returns how many bytes come before the first marker that is not a restart. Throws Declined if
// none does.
size_t coded_length(Bytes rest);

// Throws Declined unless the image ends with the first marker.
void check_end_of_image(Bytes rest);

// A whole scan as one plain stream of bits.
struct ScanData {
  // Returns the rest of `coded`, from the first marker that is not the restart which is due.
  // `bytes` can be read for `spare_blocks` blocks past its end.
  Bytes read(const Kernels& kernels, Bytes coded, int spare_blocks);

  Buffer<uint8_t> bytes;
  size_t size = 0;
  std::vector<uint32_t> restarts;  // where in `bytes` each interval after the first starts
  StuffedBytes removed;
};

}  // namespace stoker::jpeg
