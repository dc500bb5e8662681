// Kernels that move pixels without changing them. The lines of `to` must be padded to whole
// vectors, and may be written past their ends.

// Writes the `count` levels that come before `end`, from the last to the first.
STOKER_INLINE void mirror_line(const uint8_t* end, int count, uint8_t* to) {
  for (int x = 0; x < count; x += kVectorBytes)
    store(to + x, reverse_bytes(load(end - kVectorBytes - x)));
}

// Flips left to right.
void mirror(const Image from, const Image to) {
  for (int y = 0; y < from.size.height; ++y) {
    for (int c = 0; c < to.channels; ++c)
      mirror_line(from.line(y, c) + from.size.width, from.size.width, to.line(y, c));
  }
}

// The transpose works in whole tiles, so both images must come from allocate_image, or be windows
// of such.
void transpose_image(Image from, Image to) {
  for (int c = 0; c < to.channels; ++c) {
    for (int y = 0; y < from.size.height; y += kTileSide) {
      for (int x = 0; x < from.size.width; x += kLanes * kTileSide) {
        uint8_t *inputs[kLanes], *outputs[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int left = x + lane * kTileSide < from.size.width ? x + lane * kTileSide : x;
          inputs[lane] = from.line(y, c) + left;
          outputs[lane] = to.line(left, c) + y;
        }
        transpose_tile(TileRows(inputs, 0, from.row_stride), TileRows(outputs, 0, to.row_stride));
      }
    }
  }
}

STOKER_INLINE void copy_vectors(const uint8_t* from, int count, uint8_t* to) {
  for (int x = 0; x < count; x += kVectorBytes) store(to + x, load(from + x));
}

// Returns the columns of a crop that lie inside its picture, counted from the crop's left edge.
STOKER_INLINE Range inner_columns(const PaddedCrop& crop) {
  const Range picture{-crop.box.x.begin, crop.picture.width - crop.box.x.begin};
  const int width = crop.box.x.size();
  return {std::clamp(picture.begin, 0, width), std::clamp(picture.end, 0, width)};
}

// Crops one vector's width of some rows. `from` is where it would start in the picture, if it has a
// part.
STOKER_INLINE void crop_column(const Image from, Range inner, Colour fill, const Image to) {
  const auto inside = U8s(byte_places() - uint8_t(inner.begin)) < uint8_t(inner.size());
  for (int c = 0; c < to.channels; ++c) {
    const U8s outside = U8s{} + fill[c];
    for (int y = 0; y < to.size.height; ++y)
      store(to.line(y, c), Vec(inner.size() == 0 ? outside
                               : inside          ? U8s(load(from.line(y, c)))
                                                 : outside));
  }
}

void crop_filled(const Image from, const PaddedCrop crop, const Image to) {
  const Range columns = inner_columns(crop);
  const Box origin = crop.box.within(crop.window);
  for (int y = 0, count; y < to.size.height; y += count) {
    // Take up to a band of rows that are all inside the picture or all outside.
    const int row = crop.box.y.begin + y;
    const bool inside = row >= 0 && row < crop.picture.height;
    count = std::min({2 * kTileSide, to.size.height - y,
                      row < 0  ? -row
                      : inside ? crop.picture.height - row
                               : to.size.height});
    for (int x = 0; x < to.size.width; x += kVectorBytes) {
      const Range inner = inside ? columns.shifted(-x).intersection({0, kVectorBytes}) : Range{};
      const Box strip = Box::at(x, y, {kVectorBytes, count});
      const Image input =
          inner.size() ? from.window(strip.shifted(origin.x.begin, origin.y.begin)) : from;
      crop_column(input, inner, crop.border.fill, to.window(strip));
    }
  }
}

STOKER_INLINE void repeat_columns(const Image from, const PaddedCrop& crop, Range columns,
                                  const Image to) {
  for (int x = columns.begin; x < columns.end; ++x) {
    const int source =
        crop.border.source(crop.box.x.begin + x, crop.picture.width) - crop.window.x.begin;
    for (int y = 0; y < to.size.height; ++y) {
      for (int c = 0; c < to.channels; ++c) to.line(y, c)[x] = from.line(y, c)[source];
    }
  }
}

void crop_repeating(const Image from, const PaddedCrop crop, const Image to) {
  const Range inner = inner_columns(crop);
  const int first = crop.box.x.begin + inner.begin - crop.window.x.begin;
  // The rows inside the picture go together, so that each column's source is worked out once.
  for (int y = 0, count; y < to.size.height; y += count) {
    const int row = crop.box.y.begin + y;
    count = row < 0 ? 1 : std::clamp(crop.picture.height - row, 1, to.size.height - y);
    const int source = crop.border.source(row, crop.picture.height) - crop.window.y.begin;
    const Image input = from.rows(source, count), output = to.rows(y, count);
    for (int i = 0; i < count && inner.size() > 0; ++i) {
      for (int c = 0; c < to.channels; ++c)
        copy_vectors(input.line(i, c) + first, inner.size(), output.line(i, c) + inner.begin);
    }
    repeat_columns(input, crop, {0, inner.begin}, output);
    repeat_columns(input, crop, {inner.end, to.size.width}, output);
  }
}

// `from` is crop.window, and `to` becomes crop.box.
void crop_padded(Image from, const PaddedCrop& crop, Image to) {
  (crop.border.mode == Padding::kConstant ? crop_filled : crop_repeating)(from, crop, to);
}

// Compilers vectorise this loop and the one that joins channels well.
STOKER_INLINE void split_channels(const uint8_t* __restrict rgb, int count, uint8_t* __restrict red,
                                  uint8_t* __restrict green, uint8_t* __restrict blue) {
  for (ptrdiff_t x = 0; x < count; ++x) {
    red[x] = rgb[3 * x];
    green[x] = rgb[3 * x + 1];
    blue[x] = rgb[3 * x + 2];
  }
}

// The same for pixels of four bytes, which is how Pillow keeps RGB.
STOKER_INLINE void split_padded_channels(const uint8_t* __restrict rgbx, int count,
                                         uint8_t* __restrict red, uint8_t* __restrict green,
                                         uint8_t* __restrict blue) {
  for (ptrdiff_t x = 0; x < count; ++x) {
    red[x] = rgbx[4 * x];
    green[x] = rgbx[4 * x + 1];
    blue[x] = rgbx[4 * x + 2];
  }
}

STOKER_INLINE void join_channels(const uint8_t* red, const uint8_t* green, const uint8_t* blue,
                                 int count, uint8_t* __restrict rgb) {
  for (ptrdiff_t x = 0; x < count; ++x) {
    rgb[3 * x] = red[x];
    rgb[3 * x + 1] = green[x];
    rgb[3 * x + 2] = blue[x];
  }
}

// A crop of a large picture is many short lines, each over before the CPU has seen a pattern in it.
STOKER_INLINE void fetch_row(const PixelView& from, int left, int y, int width) {
  if (y >= from.size.height || from.size.width <= kCacheLine) return;
  const int lines = from.column_stride == 1 && from.channel_stride != 0 ? from.channels : 1;
  for (int c = 0; c < lines; ++c) {
    const uint8_t* const line = from.at(left, y) + c * from.channel_stride;
    for (ptrdiff_t x = 0; x < width * from.column_stride + kCacheLine; x += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(line) + x));
  }
}

// Fills `to` with the pixels of `from` that start at (left, top). Short lines are read as whole
// vectors wherever that stays inside `from`.
void read_pixels(const PixelView& view, int left, int top, const Image to) {
  constexpr int kRowsAhead = 6;
  const PixelView from = view;
  const int width = to.size.width, rounded = round_up(width, kVectorBytes);
  const bool packed = from.channels == kRgb && from.channel_stride == 1 &&
                      (from.column_stride == kRgb || from.column_stride == kRgb + 1);
  for (int y = 0; y < to.size.height; ++y) {
    fetch_row(from, left, top + y + kRowsAhead, width);
    const uint8_t* const row = from.at(left, top + y);
    const ptrdiff_t spare = from.row_stride * (from.size.height - 1 - top - y) +
                            from.column_stride * (from.size.width - left - rounded);
    const bool has_room = from.row_stride > 0 && spare >= 0;
    if (packed) {
      const int count = has_room ? rounded : width;
      uint8_t *red = to.line(y, 0), *green = to.line(y, 1), *blue = to.line(y, 2);
      from.column_stride == kRgb ? split_channels(row, count, red, green, blue)
                                 : split_padded_channels(row, count, red, green, blue);
      continue;
    }
    for (int c = 0; c < to.channels; ++c) {
      const uint8_t* const source = row + c * from.channel_stride;
      uint8_t* const line = to.line(y, c);
      if (from.column_stride == 1 && has_room) {
        copy_vectors(source, width, line);
      } else {
        for (int x = 0; x < width; ++x) line[x] = source[x * from.column_stride];
      }
    }
  }
}
