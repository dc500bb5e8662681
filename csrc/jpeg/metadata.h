#pragma once

#include <optional>

#include "base/buffer.h"

namespace stoker::jpeg {

// What the application segments say about the colour space and the orientation.
struct Metadata {
  bool jfif = false;
  std::optional<int> adobe_transform;
  Bytes exif;
  int exif_segments = 0;
  Bytes xmp;

  // Takes in the segment APP<number>. Pillow parses some of these and gives up on a file whose
  // metadata is malformed in certain ways; for all of those this throws Declined.
  void read(int number, Bytes segment);

  // EXIF's number, from 1 (upright) to 8. Throws Declined if Pillow might find another.
  int orientation() const;
};

}  // namespace stoker::jpeg
