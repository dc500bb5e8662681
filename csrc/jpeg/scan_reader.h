#pragma once

#include "jpeg/code.h"
#include "jpeg/scan_data.h"

namespace stoker::jpeg {

// One scan of a progressive file, and how far it has been read.
struct ScanReader {
  struct Place {
    size_t bit = 0;        // in `data`
    int empty_blocks = 0;  // that are left of a run with no new coefficient
    std::array<int, kMaxComponents> dc{};
  };

  const Scan* scan = nullptr;
  ScanData data;
  std::array<TabledCode, kMaxComponents> codes;
  Place place;
};

// The first MCUs of a row, to which each scan in turn adds its part.
struct McuRow {
  int number;
  int mcus;
  int16_t* blocks;
  uint64_t* nonzero;  // for each block, a bit for each place but the first
};

}  // namespace stoker::jpeg
