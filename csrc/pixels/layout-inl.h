// Kernels that move pixels without changing them.

// Flips left to right. The lines of `to` must be padded to whole vectors.
void mirror(Image from, Image to) {
  for (int y = 0; y < from.size.height; ++y) {
    for (int c = 0; c < kChannels; ++c) {
      const uint8_t* last = from.line(y, c) + from.size.width - kVectorBytes;
      uint8_t* line = to.line(y, c);
      for (int x = 0; x < from.size.width; x += kVectorBytes)
        store(line + x, reverse_bytes(load(last - x)));
    }
  }
}

// Fills one row from packed RGB. Compilers vectorise this loop and the next well.
void split_channels(const uint8_t* __restrict rgb, Image row) {
  uint8_t* const __restrict red = row.line(0, 0);
  uint8_t* const __restrict green = row.line(0, 1);
  uint8_t* const __restrict blue = row.line(0, 2);
  for (ptrdiff_t x = 0; x < row.size.width; ++x) {
    red[x] = rgb[3 * x];
    green[x] = rgb[3 * x + 1];
    blue[x] = rgb[3 * x + 2];
  }
}

STOKER_INLINE void join_channels(const uint8_t* red, ptrdiff_t line_stride, int count,
                                 uint8_t* __restrict rgb) {
  const uint8_t *green = red + line_stride, *blue = green + line_stride;
  for (ptrdiff_t x = 0; x < count; ++x) {
    rgb[3 * x] = red[x];
    rgb[3 * x + 1] = green[x];
    rgb[3 * x + 2] = blue[x];
  }
}
