// Turns the hue by way of HSV. The loops are short and of one width each, so that they vectorise.

constexpr int kHuePiece = 256;

struct Channels {
  uint8_t* __restrict red;
  uint8_t* __restrict green;
  uint8_t* __restrict blue;
};

template <class T>
STOKER_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
STOKER_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// The hexagon's sectors count from red, through green at 2 and blue at 4. Sector 6 is sector 0.
template <class Sector, class T>
STOKER_INLINE void from_sector(Sector sector, T high, T middle, T low, T& red, T& green, T& blue) {
  const bool rising = (sector == 0) | (sector == 6);
  red = (sector == 1) | (sector == 4) ? middle : (sector == 2) | (sector == 3) ? low : high;
  green = rising | (sector == 3) ? middle : sector < 3 ? high : low;
  blue = (sector == 2) | (sector == 5) ? middle : rising | (sector == 1) ? low : high;
}

// Pillow's 8-bit HSV. Of its three ratios (max - channel) / chroma, one is 0 and one is 1, so a hue
// in sixths of a turn is an odd whole number plus or minus the third. These formulas give Pillow's
// bytes for all 2^24 colours, which a test checks.
class PillowHsv {
 public:
  STOKER_INLINE void read(Channels rgb, int count) {
    for (int i = 0; i < count; ++i) {
      const uint8_t r = rgb.red[i], g = rgb.green[i], b = rgb.blue[i];
      const uint8_t high = larger(larger(r, g), b), low = smaller(smaller(r, g), b);
      const uint8_t middle = larger(smaller(r, g), smaller(larger(r, g), b));
      const uint8_t after = r == high ? g : g == high ? b : r;
      const int8_t primary = r == high ? 0 : g == high ? 2 : 4;
      value_[i] = high;
      chroma_[i] = high - low;
      distance_[i] = high - middle;
      direction_[i] = after == low ? 1 : -1;
      corner_[i] = static_cast<int8_t>(primary - direction_[i]);
    }
    for (int i = 0; i < count; ++i) {
      const float chroma = larger<uint8_t>(chroma_[i], 1), value = larger<uint8_t>(value_[i], 1);
      const float sixths = corner_[i] + int16_t(direction_[i] * distance_[i]) / chroma;
      hue_[i] = static_cast<uint8_t>(int((sixths / 6 + (sixths < 0 ? 1.f : 0.f)) * 255));
      saturation_[i] = static_cast<uint8_t>(int(uint16_t(255 * chroma_[i]) / value));
    }
  }

  STOKER_INLINE void write(uint8_t shift, Channels rgb, int count) {
    for (int i = 0; i < count; ++i) {
      const uint16_t sixfold = 6 * uint8_t(hue_[i] + shift), sector = sixfold / 255;
      const uint8_t within = static_cast<uint8_t>(sixfold - 255 * sector);
      const uint8_t descent = sector & 1 ? within : 255 - within;
      const uint16_t range = value_[i] * saturation_[i];
      hue_[i] = static_cast<uint8_t>(sector);
      chroma_[i] = static_cast<uint8_t>(uint16_t(range + 127) / 255);
      distance_[i] = static_cast<uint8_t>(int(float(range * descent) * (1.f / 65025) + 0.5f));
    }
    for (int i = 0; i < count; ++i) {
      uint8_t r, g, b;
      from_sector<uint8_t, uint8_t>(hue_[i], value_[i], value_[i] - distance_[i],
                                    value_[i] - chroma_[i], r, g, b);
      rgb.red[i] = r, rgb.green[i] = g, rgb.blue[i] = b;
    }
  }

 private:
  alignas(kMaxVector) uint8_t hue_[kHuePiece], saturation_[kHuePiece], value_[kHuePiece];
  alignas(kMaxVector) uint8_t chroma_[kHuePiece], distance_[kHuePiece];
  alignas(kMaxVector) int8_t corner_[kHuePiece], direction_[kHuePiece];
};

// torchvision's, for tensors: in floats from 0 to 1.
template <bool kV2>
STOKER_INLINE void turn_tensor_hue(float shift, Channels rgb, int count) {
  constexpr float kLevelToUnit = static_cast<float>(1. / 255), kUnitToLevel = 255.999f;
  for (int i = 0; i < count; ++i) {
    float r = kV2 ? rgb.red[i] * kLevelToUnit : rgb.red[i] / 255.f;
    float g = kV2 ? rgb.green[i] * kLevelToUnit : rgb.green[i] / 255.f;
    float b = kV2 ? rgb.blue[i] * kLevelToUnit : rgb.blue[i] / 255.f;
    const float v = larger(larger(r, g), b), chroma = v - smaller(smaller(r, g), b);
    const float s = chroma / (chroma == 0 ? 1 : v), divisor = chroma == 0 ? 1 : chroma;
    const float rc = (v - r) / divisor, gc = (v - g) / divisor, bc = (v - b) / divisor;
    const float sixths = r == v ? bc - gc : g == v ? 2 + rc - bc : 4 + gc - rc;
    float h = (kV2 ? sixths * static_cast<float>(1. / 6) : sixths / 6) + 1;
    h = h - std::floor(h) + shift;
    h = (h - std::floor(h)) * 6;
    const int sector = static_cast<int>(h);
    const float f = h - sector, rising = kV2 ? s * f + (1 - s) : 1 - s * (1 - f);
    const float middle = smaller(1.f, v * (sector & 1 ? 1 - s * f : rising));
    from_sector(sector, v, middle, v * (1 - s), r, g, b);
    rgb.red[i] = static_cast<uint8_t>(int(r * kUnitToLevel));
    rgb.green[i] = static_cast<uint8_t>(int(g * kUnitToLevel));
    rgb.blue[i] = static_cast<uint8_t>(int(b * kUnitToLevel));
  }
}

// `shift` is in turns.
void turn_hue(double shift, Arithmetic arithmetic, Image image) {
  PillowHsv hsv;
  for (int y = 0; y < image.size.height; ++y) {
    for (int x = 0; x < image.size.width; x += kHuePiece) {
      const Channels rgb{image.line(y, 0) + x, image.line(y, 1) + x, image.line(y, 2) + x};
      const int count = std::min(kHuePiece, image.size.width - x);
      if (arithmetic == Arithmetic::kPillow) {
        hsv.read(rgb, count);
        hsv.write(static_cast<uint8_t>(static_cast<int>(shift * 255)), rgb, count);
      } else if (arithmetic == Arithmetic::kTensorV1) {
        turn_tensor_hue<false>(static_cast<float>(shift), rgb, count);
      } else {
        turn_tensor_hue<true>(static_cast<float>(shift), rgb, count);
      }
    }
  }
}
