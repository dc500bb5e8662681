#pragma once

#include <optional>

#include "base/buffer.h"

namespace stoker::jpeg {

// What the application segments say about the colour space.
struct Metadata {
  bool jfif = false;
  std::optional<int> adobe_transform;

  // Takes in the segment APP<number>. Pillow parses some of these and gives up on a file whose
  // metadata is malformed in certain ways; for all of those this throws Declined.
  void read(int number, Bytes segment);
};

}  // namespace stoker::jpeg
