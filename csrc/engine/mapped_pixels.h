#pragma once

#include <optional>

#include "pixels/image.h"

namespace stoker {

// Touching a mapped file past its end kills the process with SIGBUS, and anyone may cut it short
// at any time. So the system is asked to copy the pixels into `scratch`, which merely fails.
// Where it cannot be asked, or the pixels are spread over the file, they are returned as they are.
std::optional<PixelView> copy_mapped(const PixelView& pixels, Buffer<uint8_t>& scratch);

}  // namespace stoker
