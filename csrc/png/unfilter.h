#pragma once

#include "simd/kernels.h"

namespace stoker::png {

// Rows as a PNG file compresses them: each is a byte that names its filter, and `bytes` of data.
struct FilteredRows {
  uint8_t* start;  // It points into a Buffer, whose margins are read and written back unchanged.
  ptrdiff_t bytes;
  int count;

  ptrdiff_t stride() const { return bytes + 1; }
  uint8_t* data(int y) const { return start + y * stride() + 1; }
  uint8_t filter(int y) const { return start[y * stride()]; }
};

// Undoes the filters in place. A pixel takes from 1 to 4 bytes, or counts as 1 if it takes less.
// Returns false, and changes nothing, if a row names an unknown filter.
bool unfilter(const Kernels& kernels, FilteredRows rows, int pixel_bytes);

}  // namespace stoker::png
