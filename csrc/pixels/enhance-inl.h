// The colour kernels: level maps, and then grey, saturation and sharpness in each arithmetic.

void map_levels(const LevelMap& map, const Image image) {
  for (int c = 0; c < image.channels; ++c) {
    const ByteTable table(map[c].data());
    for (int y = 0; y < image.size.height; ++y) {
      uint8_t* const line = image.line(y, c);
      for (int x = 0; x < image.size.width; x += kVectorBytes)
        store_first(line + x, table.look_up(load(line + x)), image.size.width - x);
    }
  }
}

// Returns the range from the lowest level of a channel to its highest.
Range levels_used(Image image, int channel) {
  uint8_t low = 255, high = 0;
  for (int y = 0; y < image.size.height; ++y) {
    const uint8_t* const line = image.line(y, channel);
    for (int x = 0; x < image.size.width; ++x) {
      low = line[x] < low ? line[x] : low;
      high = line[x] > high ? line[x] : high;
    }
  }
  return {low, high + 1};
}

struct Rgb {
  U8s red, green, blue;
};

STOKER_INLINE Rgb load_rgb(const uint8_t* red, ptrdiff_t stride) {
  return {U8s(load(red)), U8s(load(red + stride)), U8s(load(red + 2 * stride))};
}

// The loop of the kernels that change all three channels of a pixel together.
template <class Change>
void change_pixels(const Change change, const Image image) {
  const ptrdiff_t stride = image.line_stride;
  for (int y = 0; y < image.size.height; ++y) {
    for (int x = 0; x < image.size.width; x += kVectorBytes) {
      uint8_t* const red = image.line(y, 0) + x;
      const Rgb result = change(load_rgb(red, stride));
      store_first(red, Vec(result.red), image.size.width - x);
      store_first(red + stride, Vec(result.green), image.size.width - x);
      store_first(red + 2 * stride, Vec(result.blue), image.size.width - x);
    }
  }
}

// The weights sum to one, so green's, which is too large for a word, can be left implicit.
template <int kHalf>
STOKER_INLINE U16s pillow_grey(Rgb rgb) {
  const U16s green = to_words<kHalf>(rgb.green);
  const WordPairs others =
      pair_words(Vec(to_words<kHalf>(rgb.red) - green), Vec(to_words<kHalf>(rgb.blue) - green));
  return green + U16s(narrow<16>(add_dot(splat_sums(32768), others, {19595, 7471})));
}

// Adds up Pillow's grey levels. A word has room for the sum of 256 of them.
uint64_t sum_grey(const Image image) {
  constexpr int kMostInOneSum = 128 * kVectorBytes;
  const int width = image.size.width / kVectorBytes * kVectorBytes;
  uint64_t total = 0;
  U16s sums{};
  int summed = 0;
  const auto flush = [&] {
    for (int i = 0; i < kVectorWords; ++i) total += sums[i];
    sums = U16s{};
    summed = 0;
  };
  for (int y = 0; y < image.size.height; ++y) {
    for (int x = 0; x < width; x += kVectorBytes) {
      const Rgb rgb = load_rgb(image.line(y, 0) + x, image.line_stride);
      sums += pillow_grey<0>(rgb) + pillow_grey<1>(rgb);
      if ((summed += kVectorBytes) == kMostInOneSum) flush();
    }
    const uint8_t *red = image.line(y, 0), *green = image.line(y, 1), *blue = image.line(y, 2);
    for (int x = width; x < image.size.width; ++x)
      total += grey_of<Arithmetic::kPillow>(red[x], green[x], blue[x]);
  }
  flush();
  return total;
}

// Pillow's arithmetic is the one that recipes use, so it is written out in vectors.
class PillowSaturation {
 public:
  explicit PillowSaturation(double factor) : factor_(static_cast<float>(factor) / 65536) {}

  STOKER_INLINE Rgb operator()(Rgb rgb) const {
    const U16s first = pillow_grey<0>(rgb), second = pillow_grey<1>(rgb);
    return {to_bytes(enhanced<0>(rgb.red, first), enhanced<1>(rgb.red, second)),
            to_bytes(enhanced<0>(rgb.green, first), enhanced<1>(rgb.green, second)),
            to_bytes(enhanced<0>(rgb.blue, first), enhanced<1>(rgb.blue, second))};
  }

 private:
  template <int kHalf>
  STOKER_INLINE U16s enhanced(U8s levels, U16s grey) const {
    const U16s difference = to_words<kHalf>(levels) - grey;
    return to_words(to_floats<0>(grey) + factor_ * to_shifted_floats<0>(difference),
                    to_floats<1>(grey) + factor_ * to_shifted_floats<1>(difference));
  }

  float factor_;
};

struct PillowGrey {
  STOKER_INLINE Rgb operator()(Rgb rgb) const {
    const U8s grey = to_bytes(pillow_grey<0>(rgb), pillow_grey<1>(rgb));
    return {grey, grey, grey};
  }
};

template <Arithmetic kArithmetic>
STOKER_INLINE void saturate_line(Enhancement<kArithmetic> enhance, uint8_t* __restrict red,
                                 uint8_t* __restrict green, uint8_t* __restrict blue, int count) {
  for (int x = 0; x < count; ++x) {
    const auto grey = static_cast<float>(grey_of<kArithmetic>(red[x], green[x], blue[x]));
    red[x] = enhance(red[x], grey);
    green[x] = enhance(green[x], grey);
    blue[x] = enhance(blue[x], grey);
  }
}

template <Arithmetic kArithmetic>
void saturate_with(double factor, const Image image) {
  if constexpr (kArithmetic == Arithmetic::kPillow)
    return factor == 0 ? change_pixels(PillowGrey(), image)
                       : change_pixels(PillowSaturation(factor), image);
  for (int y = 0; y < image.size.height; ++y) {
    saturate_line(Enhancement<kArithmetic>(factor), image.line(y, 0), image.line(y, 1),
                  image.line(y, 2), image.size.width);
  }
}

// 3 x 3 ones with a five in the centre, over 13. It fills `to` from 1 to count - 2.
STOKER_INLINE void smooth_line(const uint8_t* line, ptrdiff_t stride, int count,
                               uint8_t* __restrict to) {
  const uint8_t *above = line - stride, *below = line + stride;
  // Whole vectors, to spare the compiler's loop its slow tail.
  for (int x = 1; x < 1 + round_up(count - 2, kVectorBytes); ++x) {
    const uint16_t sum = above[x - 1] + above[x] + above[x + 1] + line[x - 1] + 5 * line[x] +
                         line[x + 1] + below[x - 1] + below[x] + below[x + 1] + 6;
    to[x] = static_cast<uint8_t>(sum / 13);
  }
}

template <Arithmetic kArithmetic>
void sharpen_with(Image from, double factor, Image to) {
  const Enhancement<kArithmetic> enhance(factor);
  const auto [width, height] = from.size;
  for (int y = 0; y < height; ++y) {
    for (int c = 0; c < from.channels; ++c) {
      const uint8_t* const __restrict line = from.line(y, c);
      uint8_t* const __restrict result = to.line(y, c);
      if (y == 0 || y == height - 1) {
        std::memcpy(result, line, width);
      } else {
        smooth_line(line, from.row_stride, width, result);
        result[0] = line[0];
        result[width - 1] = line[width - 1];
      }
      for (int x = 0; x < width; ++x) result[x] = enhance.sharpened(line[x], result[x]);
    }
  }
}

#define STOKER_FOR_ARITHMETIC(function)                                    \
  (arithmetic == Arithmetic::kPillow     ? function<Arithmetic::kPillow>   \
   : arithmetic == Arithmetic::kTensorV1 ? function<Arithmetic::kTensorV1> \
                                         : function<Arithmetic::kTensorV2>)

// A factor of zero gives grey.
void saturate(double factor, Arithmetic arithmetic, Image image) {
  STOKER_FOR_ARITHMETIC(saturate_with)(factor, image);
}

// Both sides must be of three pixels or more.
void sharpen(Image from, double factor, Arithmetic arithmetic, Image to) {
  STOKER_FOR_ARITHMETIC(sharpen_with)(from, factor, to);
}

#undef STOKER_FOR_ARITHMETIC
