#pragma once

#include <vector>

#include "jpeg/bands.h"

namespace stoker::jpeg {

// Writes the form that packed_format.h describes.
class Packer {
 public:
  // The result lives until the next call, and may be read a vector past its end. Throws Declined.
  Bytes pack(Bands& bands, int orientation);

 private:
  void add_tile(const Bands& bands, int row, int first_column);
  uint8_t* make_room(size_t bytes);

  std::vector<uint8_t> bytes_;
  size_t size_ = 0;
};

}  // namespace stoker::jpeg
