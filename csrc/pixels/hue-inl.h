// Turns the hue by way of HSV.

// The hexagon's sectors count from red, through green at 2 and blue at 4. Sector 6 is sector 0.
template <class Sectors, class T>
STOKER_INLINE void from_sector(Sectors sector, T high, T middle, T low, T& red, T& green, T& blue) {
  sector = sector == 6 ? Sectors{} : sector;
  red = ((sector == 1) | (sector == 4)) ? middle : ((sector == 2) | (sector == 3)) ? low : high;
  green = ((sector == 0) | (sector == 3)) ? middle : ((sector == 1) | (sector == 2)) ? high : low;
  blue = ((sector == 2) | (sector == 5)) ? middle : ((sector == 3) | (sector == 4)) ? high : low;
}

// Pillow's 8-bit HSV. Of its three ratios (max - channel) / chroma, one is 0 and one is 1, so a hue
// in sixths of a turn is an odd whole number, a corner, plus or minus the third. These formulas
// give Pillow's bytes for all 2^24 colours, which a test checks.
class PillowHue {
 public:
  explicit PillowHue(double turns) : shift_(static_cast<uint8_t>(static_cast<int>(turns * 255))) {}

  STOKER_INLINE Rgb operator()(Rgb rgb) const {
    const auto [r, g, b] = rgb;
    const U8s high = larger(larger(r, g), b), low = smaller(smaller(r, g), b);
    const U8s middle = larger(smaller(r, g), smaller(larger(r, g), b));
    const U8s next = r == high ? g : g == high ? b : r;
    const U8s primary = r == high ? U8s{} : g == high ? U8s{} + 2 : U8s{} + 4;
    const Pixels pixels{high, high - low, high - middle, primary, U8s(next == low)};
    const Turned first = turned<0>(pixels), second = turned<1>(pixels);
    from_sector(to_bytes(first.sector, second.sector), high,
                high - to_bytes(first.distance, second.distance),
                high - to_bytes(first.chroma, second.chroma), rgb.red, rgb.green, rgb.blue);
    return rgb;
  }

 private:
  struct Pixels {
    U8s value, chroma;
    U8s distance;  // of the middle channel from the value
    U8s primary;   // the hue of the highest channel, in sixths
    U8s before;    // a mask: the hue comes before that
  };

  struct Turned {
    U16s sector, chroma, distance;
  };

  template <int kHalf>
  STOKER_INLINE Turned turned(const Pixels& pixels) const {
    const U16s value = to_words<kHalf>(pixels.value), chroma = to_words<kHalf>(pixels.chroma);
    const U16s sign = (to_words<kHalf>(pixels.before) & 2) - 1;
    const U16s corner = to_words<kHalf>(pixels.primary) - sign;
    const U16s offset = to_words<kHalf>(pixels.distance) * sign;
    const U16s one = U16s{} + 1, divisor = larger(chroma, one), safe_value = larger(value, one);
    const U16s hue =
        to_words(hue_of<0>(corner, offset, divisor), hue_of<1>(corner, offset, divisor));
    const U16s saturation = to_words(to_floats<0>(chroma * 255) / to_floats<0>(safe_value),
                                     to_floats<1>(chroma * 255) / to_floats<1>(safe_value));

    const U16s sixfold = ((hue + shift_) & 255) * 6, sector = sixfold / 255;
    const U16s within = sixfold - sector * 255, range = value * saturation;
    const U16s descent = (sector & 1) == 0 ? 255 - within : within;
    return {sector, (range + 127) / 255,
            to_words(to_floats<0>(range) * to_floats<0>(descent) * (1.f / 65025) + 0.5f,
                     to_floats<1>(range) * to_floats<1>(descent) * (1.f / 65025) + 0.5f)};
  }

  // The sixths are 2^16 times too large until the end, which changes no rounding.
  template <int kHalf>
  static STOKER_INLINE Floats hue_of(U16s corner, U16s offset, U16s chroma) {
    const Floats sixths = to_shifted_floats<kHalf>(corner) +
                          to_shifted_floats<kHalf>(offset) / to_floats<kHalf>(chroma);
    return (sixths / 6 + (sixths < 0 ? Floats{} + 65536 : Floats{})) * (255.f / 65536);
  }

  uint16_t shift_;
};

// torchvision's, for tensors: in floats from 0 to 1.
template <bool kV2>
class TensorHue {
 public:
  explicit TensorHue(double turns) : shift_(static_cast<float>(turns)) {}

  // The order of the channels is the same in bytes as in floats, so it is worked out in bytes.
  STOKER_INLINE Rgb operator()(Rgb rgb) const {
    const auto [r, g, b] = rgb;
    const U8s high = larger(larger(r, g), b), low = smaller(smaller(r, g), b);
    const Pixels pixels{high, low,
                        r == high   ? b
                        : g == high ? r
                                    : g,
                        r == high   ? g
                        : g == high ? b
                                    : r,
                        r == high   ? U8s{}
                        : g == high ? U8s{} + 2
                                    : U8s{} + 4};
    const Turned p = turned<0, 0>(pixels), q = turned<0, 1>(pixels), s = turned<1, 0>(pixels),
                 t = turned<1, 1>(pixels);
    const U8s sector = to_bytes(U16s(pack_words(Vec(p.sector), Vec(q.sector))),
                                U16s(pack_words(Vec(s.sector), Vec(t.sector))));
    // The highest level comes back from floats as it was.
    from_sector(sector, high, to_levels(p.middle, q.middle, s.middle, t.middle),
                to_levels(p.low, q.low, s.low, t.low), rgb.red, rgb.green, rgb.blue);
    return rgb;
  }

 private:
  struct Pixels {
    U8s high, low;
    U8s before, after;  // the channels round the highest one
    U8s primary;        // the hue of the highest channel, in sixths
  };

  struct Turned {
    I32s sector;
    Floats middle, low;
  };

  template <int kHalf, int kQuarter>
  static STOKER_INLINE Floats to_units(U8s levels) {
    const Floats values = to_floats<kQuarter>(to_words<kHalf>(levels));
    return kV2 ? values * static_cast<float>(1. / 255) : values / 255;
  }

  static STOKER_INLINE U8s to_levels(Floats a, Floats b, Floats c, Floats d) {
    return to_bytes(to_words(a * 255.999f, b * 255.999f), to_words(c * 255.999f, d * 255.999f));
  }

  template <int kHalf, int kQuarter>
  STOKER_INLINE Turned turned(const Pixels& pixels) const {
    const Floats v = to_units<kHalf, kQuarter>(pixels.high), one = Floats{} + 1;
    const Floats chroma = v - to_units<kHalf, kQuarter>(pixels.low);
    // This is far below one level, and only keeps 0 / 0 away.
    const Floats tiny = Floats{} + 1e-6f, divisor = larger(chroma, tiny);
    const Floats s = chroma / larger(v, tiny);
    const Floats sixths = to_floats<kQuarter>(to_words<kHalf>(pixels.primary)) +
                          (v - to_units<kHalf, kQuarter>(pixels.before)) / divisor -
                          (v - to_units<kHalf, kQuarter>(pixels.after)) / divisor;
    Floats h = (kV2 ? sixths * static_cast<float>(1. / 6) : sixths / 6) + 1;
    h = (h >= 1 ? h - 1 : h) + shift_;
    h = (h >= 1 ? h - 1 : h < 0 ? h + 1 : h) * 6;
    const I32s sector = __builtin_convertvector(h, I32s);
    const Floats f = h - __builtin_convertvector(sector, Floats);
    const Floats rising = kV2 ? s * f + (1 - s) : 1 - s * (1 - f);
    const Floats middle = smaller(one, v * ((sector & 1) == 0 ? rising : 1 - s * f));
    return {sector, middle, v * (1 - s)};
  }

  float shift_;
};

void turn_hue(double turns, Arithmetic arithmetic, Image image) {
  if (arithmetic == Arithmetic::kPillow) return change_pixels(PillowHue(turns), image);
  if (arithmetic == Arithmetic::kTensorV1) return change_pixels(TensorHue<false>(turns), image);
  change_pixels(TensorHue<true>(turns), image);
}
