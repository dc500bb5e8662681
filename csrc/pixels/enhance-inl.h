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
class PillowEnhancement {
 public:
  explicit PillowEnhancement(double factor) : factor_(static_cast<float>(factor) / 65536) {}

  // The bases are those of the first and the second half of each lane.
  STOKER_INLINE U8s operator()(U8s levels, U16s first, U16s second) const {
    return to_bytes(enhanced<0>(levels, first), enhanced<1>(levels, second));
  }

 private:
  template <int kHalf>
  STOKER_INLINE U16s enhanced(U8s levels, U16s base) const {
    const U16s difference = to_words<kHalf>(levels) - base;
    return to_words(to_floats<0>(base) + factor_ * to_shifted_floats<0>(difference),
                    to_floats<1>(base) + factor_ * to_shifted_floats<1>(difference));
  }

  float factor_;
};

struct PillowSaturation {
  STOKER_INLINE Rgb operator()(Rgb rgb) const {
    const U16s first = pillow_grey<0>(rgb), second = pillow_grey<1>(rgb);
    return {enhance(rgb.red, first, second), enhance(rgb.green, first, second),
            enhance(rgb.blue, first, second)};
  }

  PillowEnhancement enhance;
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
                       : change_pixels(PillowSaturation{PillowEnhancement(factor)}, image);
  for (int y = 0; y < image.size.height; ++y) {
    saturate_line(Enhancement<kArithmetic>(factor), image.line(y, 0), image.line(y, 1),
                  image.line(y, 2), image.size.width);
  }
}

template <int kHalf>
STOKER_INLINE U16s sum_of_two(const uint8_t* a, const uint8_t* b) {
  return U16s(dot(pair_bytes<kHalf>(load(a), load(b)), ByteWeights(1, 1)));
}

// 3 x 3 ones with a five in the centre, over 13 and rounded.
template <int kHalf>
STOKER_INLINE U16s smoothed(const uint8_t* centre, ptrdiff_t stride) {
  constexpr auto sum = sum_of_two<kHalf>;
  const uint8_t *above = centre - stride, *below = centre + stride;
  const U16s total = sum(above - 1, below - 1) + sum(above, below) + sum(above + 1, below + 1) +
                     sum(centre - 1, centre + 1) + to_words<kHalf>(U8s(load(centre))) * 5 + 6;
  return U16s(scale_down16(Vec(total), divide_up(65536, 13)));
}

// The pixels at the edge are their own smooth values.
template <Arithmetic kArithmetic>
void sharpen_with(const Image from, double factor, const Image to) {
  const Enhancement<kArithmetic> enhance(factor);
  const PillowEnhancement enhance_vector(factor);
  const auto [width, height] = from.size;
  for (int y = 0; y < height; ++y) {
    for (int c = 0; c < from.channels; ++c) {
      const uint8_t* const __restrict line = from.line(y, c);
      uint8_t* const __restrict result = to.line(y, c);
      if (y == 0 || y == height - 1) {
        std::memcpy(result, line, width);
      } else {
        for (int x = 0; x < width; x += kVectorBytes) {
          const U16s first = smoothed<0>(line + x, from.row_stride);
          const U16s second = smoothed<1>(line + x, from.row_stride);
          store(result + x, Vec(kArithmetic == Arithmetic::kPillow
                                    ? enhance_vector(U8s(load(line + x)), first, second)
                                    : to_bytes(first, second)));
        }
        result[0] = line[0];
        result[width - 1] = line[width - 1];
      }
      if (kArithmetic == Arithmetic::kPillow) continue;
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
