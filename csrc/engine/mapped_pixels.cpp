#include "engine/mapped_pixels.h"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

namespace stoker {

#if defined(__linux__)
std::optional<PixelView> copy_mapped(const PixelView& pixels, Buffer<uint8_t>& scratch) {
  const auto [width, height] = pixels.size;
  ptrdiff_t first = 0, last = 0;
  for (const ptrdiff_t reach :
       {(height - 1) * pixels.row_stride, (width - 1) * pixels.column_stride,
        (pixels.channels - 1) * pixels.channel_stride})
    (reach < 0 ? first : last) += reach;
  const size_t bytes = last - first + 1;
  if (bytes > size_t{4} * pixels.channels * width * height) return pixels;

  const iovec from{const_cast<uint8_t*>(pixels.data + first), bytes};
  const iovec to{scratch.reserve(bytes), bytes};
  const ssize_t count = process_vm_readv(getpid(), &to, 1, &from, 1, 0);
  if (count < 0 && errno != EFAULT) return pixels;  // Some sandboxes forbid the call.
  if (count != ssize_t(bytes)) return std::nullopt;
  PixelView copy = pixels;
  copy.data = scratch.data() - first;
  return copy;
}
#else
std::optional<PixelView> copy_mapped(const PixelView& pixels, Buffer<uint8_t>&) { return pixels; }
#endif

}  // namespace stoker
