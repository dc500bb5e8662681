#pragma once

#include <cstdint>
#include <vector>

#include "pixels/image.h"

namespace stoker {

// How a finished image is written into a batch.
struct OutputFormat {
  bool channels_last = false;
  // For each channel, the output's bits for each of the 256 levels; empty for plain bytes. Any
  // chain of casts, scaling and normalising is such a table, so its result is torch's own.
  std::vector<uint8_t> table;

  size_t item_bytes() const { return table.empty() ? 1 : table.size() / (kChannels * 256); }
  size_t image_bytes(Size size) const {
    return item_bytes() * kChannels * size.width * size.height;
  }
};

}  // namespace stoker
