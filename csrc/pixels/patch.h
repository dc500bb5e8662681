#pragma once

#include <optional>

#include "pixels/output.h"
#include "simd/kernels.h"

namespace stoker {

// A rectangle that is erased after the image has been converted to floats.
struct Patch {
  Box box;
  PerChannel value{};
  std::optional<uint64_t> noise;  // the key of a normal draw for each item, in place of `value`

  // Writes the values of one line of the box.
  void line_values(const Kernels& kernels, int channel, int y, float* to) const;
};

// Erases the patch in `image`, which has already been written in this format.
void write_patch(const Kernels& kernels, const Patch& patch, const OutputFormat& format, Size size,
                 Buffer<float>& scratch, void* image);

// Appends what write_patch would write, as floats: a plane for each channel, or one value if it is
// plain.
void append_patch(const Kernels& kernels, const Patch& patch, const OutputFormat& format,
                  std::vector<float>& to);

}  // namespace stoker
