// The loop of the kernels that change all three channels of a pixel together.

struct Rgb {
  U8s red, green, blue;
};

template <class Change>
STOKER_INLINE Rgb changed(const Change& change, const uint8_t* red, ptrdiff_t stride) {
  return change(Rgb{U8s(load(red)), U8s(load(red + stride)), U8s(load(red + 2 * stride))});
}

template <class Change>
void change_pixels(const Change change, const Image image) {
  const ptrdiff_t stride = image.line_stride;
  for (int y = 0; y < image.size.height; ++y) {
    for (int x = 0; x < image.size.width; x += kVectorBytes) {
      uint8_t* const red = image.line(y, 0) + x;
      const Rgb result = changed(change, red, stride);
      store_first(red, Vec(result.red), image.size.width - x);
      store_first(red + stride, Vec(result.green), image.size.width - x);
      store_first(red + 2 * stride, Vec(result.blue), image.size.width - x);
    }
  }
}
