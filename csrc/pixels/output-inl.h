// Writes a finished image into a batch. Nothing outside the image is touched, since other threads
// are writing its neighbours.

// Channels-last output is joined this many pixels at a time, and then converted.
constexpr int kPiecePixels = 256;
constexpr int kPieceItems = kPiecePixels * kRgb;

// A converter turns the levels of one line, or of joined pixels, into items.
template <Formula::Encoding kEncoding>
class ByFormula {
 public:
  using Item = decltype(Formula::item<kEncoding>(0, {}, 0, 1));

  // Joined pixels need the channels' numbers repeated in their order.
  ByFormula(const Formula& formula, int pixels) : scale_(formula.scale) {
    for (int i = 0; i < pixels * kRgb; i += kRgb) {
      std::copy_n(formula.mean.begin(), kRgb, means_ + i);
      std::copy_n(formula.deviation.begin(), kRgb, deviations_ + i);
    }
  }

  STOKER_INLINE void line(const uint8_t* levels, int channel, int count,
                          Item* __restrict to) const {
    const float mean = means_[channel], deviation = deviations_[channel];
    if (is_done_in_vectors(count)) {
      for (int i = 0; i < count - kVectorFloats; i += kVectorFloats)
        convert_vector(levels + i, mean, deviation, to + i);
      return convert_vector(levels + count - kVectorFloats, mean, deviation,
                            to + count - kVectorFloats);
    }
    for (int i = 0; i < count; ++i)
      to[i] = Formula::item<kEncoding>(levels[i], scale_, mean, deviation);
  }

  STOKER_INLINE void joined(const uint8_t* levels, int count, Item* __restrict to) const {
    int i = 0;
    for (; is_done_in_vectors(count - i); i += kVectorFloats)
      convert_vector(levels + i, load_floats(means_ + i), load_floats(deviations_ + i), to + i);
    for (; i < count; ++i)
      to[i] = Formula::item<kEncoding>(levels[i], scale_, means_[i], deviations_[i]);
  }

 private:
  // With one lane, or with halves to pack, the compiler's own loop is as good.
  static constexpr bool is_done_in_vectors(int count) {
    return kEncoding == Formula::kFloat32 && kLanes > 1 && count >= kVectorFloats;
  }

  // This is Formula::item for a vector of levels.
  template <class T>
  STOKER_INLINE void convert_vector(const uint8_t* levels, T mean, T deviation, Item* to) const {
    const Floats x = load_as_floats(levels);
    store(to, Vec((x * scale_.high + x * scale_.low - mean) / deviation));
  }

  alignas(kMaxVector) float means_[kPieceItems];
  alignas(kMaxVector) float deviations_[kPieceItems];
  Formula::Scale scale_;
};

template <class T>
class ByTable {
 public:
  using Item = T;

  explicit ByTable(const OutputFormat& format) {
    std::memcpy(table_, format.table.data(), sizeof table_);
  }

  STOKER_INLINE void line(const uint8_t* levels, int channel, int count, Item* to) const {
    for (int i = 0; i < count; ++i) to[i] = table_[channel][levels[i]];
  }

  STOKER_INLINE void joined(const uint8_t* levels, int count, Item* to) const {
    for (int i = 0; i < count; i += kRgb) {
      for (int c = 0; c < kRgb; ++c) to[i + c] = table_[c][levels[i + c]];
    }
  }

 private:
  Item table_[kRgb][256];
};

struct Unchanged {
  using Item = uint8_t;

  STOKER_INLINE void line(const uint8_t* levels, int, int count, Item* to) const {
    joined(levels, count, to);
  }

  STOKER_INLINE void joined(const uint8_t* levels, int count, Item* to) const {
    if (count < kVectorBytes) return void(std::memcpy(to, levels, count));
    const int last = count - kVectorBytes;
    for (int i = 0; i < last; i += kVectorBytes) store(to + i, load(levels + i));
    store(to + last, load(levels + last));
  }
};

// A batch is far larger than the cache, so writing it would otherwise wait on every line.
STOKER_INLINE void fetch_ahead(const void* to, size_t bytes) {
  constexpr size_t kDistance = 2048;
  for (size_t offset = 0; offset < bytes; offset += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(to) + kDistance + offset), 1);
}

// Returns `count` levels of a line from `x` on, counted in the image as it is written. Those of a
// mirrored image are turned round in `piece`.
STOKER_INLINE const uint8_t* levels_of(const FinishedImage& from, int y, int channel, int x,
                                       int count, uint8_t* piece) {
  const uint8_t* const line = from.pixels.line(y, channel);
  if (!from.is_mirrored) return line + x;
  mirror_line(line + from.pixels.size.width - x, count, piece);
  return piece;
}

template <class Converter>
void write_planes(const Converter& convert, const FinishedImage from, int channels,
                  typename Converter::Item* to) {
  constexpr int kMostLevels = 4 * kPiecePixels;
  alignas(kMaxVector) uint8_t piece[kMostLevels + kMaxVector];  // A load may read past the last.
  const auto [width, height] = from.pixels.size;
  if (!from.is_mirrored) {  // Going by pieces would cost a tiny image a fifth of its time.
    for (int c = 0; c < channels; ++c) {
      for (int y = 0; y < height; ++y, to += width) {
        fetch_ahead(to, width * sizeof *to);
        convert.line(from.pixels.line(y, c), c, width, to);
      }
    }
    return;
  }
  for (int c = 0; c < channels; ++c) {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; x += kMostLevels) {
        const int count = std::min(kMostLevels, width - x);
        fetch_ahead(to, count * sizeof *to);
        convert.line(levels_of(from, y, c, x, count, piece), c, count, to);
        to += count;
      }
    }
  }
}

template <class Converter>
void write_pixels(const Converter& convert, const FinishedImage from,
                  typename Converter::Item* to) {
  alignas(kMaxVector) uint8_t pieces[kRgb][kPiecePixels], joined[kPieceItems + kMaxVector];
  const auto [width, height] = from.pixels.size;
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; x += kPiecePixels) {
      const int count = std::min(kPiecePixels, width - x);
      fetch_ahead(to, kRgb * count * sizeof *to);
      join_channels(levels_of(from, y, 0, x, count, pieces[0]),
                    levels_of(from, y, 1, x, count, pieces[1]),
                    levels_of(from, y, 2, x, count, pieces[2]), count, joined);
      convert.joined(joined, kRgb * count, to);
      to += kRgb * count;
    }
  }
}

template <class Converter>
void write_with(const Converter& convert, const FinishedImage& from, const OutputFormat& format,
                void* to) {
  auto* const items = static_cast<typename Converter::Item*>(to);
  if (format.channels_last && format.channels > 1) return write_pixels(convert, from, items);
  write_planes(convert, from, format.channels, items);
}

void write_output(FinishedImage from, const OutputFormat& format, void* to) {
  from.pixels = from.pixels.as_rgb();
  if (const auto& formula = format.formula) {
    const int pixels = format.channels_last ? std::min(from.pixels.size.width, kPiecePixels) : 1;
    switch (formula->encoding) {
      case Formula::kFloat32:
        return write_with(ByFormula<Formula::kFloat32>(*formula, pixels), from, format, to);
      case Formula::kFloat16:
        return write_with(ByFormula<Formula::kFloat16>(*formula, pixels), from, format, to);
      case Formula::kBfloat16:
        return write_with(ByFormula<Formula::kBfloat16>(*formula, pixels), from, format, to);
    }
  }
  switch (format.item_bytes()) {
    case 2:
      return write_with(ByTable<uint16_t>(format), from, format, to);
    case 4:
      return write_with(ByTable<uint32_t>(format), from, format, to);
    case 8:
      return write_with(ByTable<uint64_t>(format), from, format, to);
    default:
      return write_with(Unchanged(), from, format, to);
  }
}

// Normalises values whose means and deviations repeat as those given do.
void normalize_run(const float* from, size_t count, std::span<const float> mean,
                   std::span<const float> deviation, float* to) {
  constexpr size_t kPeriod = 12 * kVectorFloats;  // A whole number of pixels of 1 to 4 channels.
  float means[kPeriod], deviations[kPeriod];
  for (size_t i = 0; i < kPeriod; ++i) {
    means[i] = mean[i % mean.size()];
    deviations[i] = deviation[i % mean.size()];
  }
  for (; count >= kPeriod; count -= kPeriod, from += kPeriod, to += kPeriod) {
    for (size_t i = 0; i < kPeriod; i += kVectorFloats) {
      const Floats centred = load_floats(from + i) - load_floats(means + i);
      store(to + i, Vec(centred / load_floats(deviations + i)));
    }
  }
  for (size_t i = 0; i < count; ++i) to[i] = (from[i] - means[i]) / deviations[i];
}

// torchvision's `normalize` in one pass, for 1 to 4 channels. `from` and `to` may be the same.
void normalize_floats(const float* from, size_t pixels, bool channels_last,
                      std::span<const float> mean, std::span<const float> deviation, float* to) {
  if (channels_last) return normalize_run(from, pixels * mean.size(), mean, deviation, to);
  for (size_t c = 0; c < mean.size(); ++c, from += pixels, to += pixels)
    normalize_run(from, pixels, mean.subspan(c, 1), deviation.subspan(c, 1), to);
}

template <class Items>
void mix_items_as(const void* partner, double share, size_t count, void* image) {
  using Stored = typename Items::Stored;
  const auto own = static_cast<typename Items::Real>(share);
  const auto other = static_cast<typename Items::Real>(1 - share);
  const Stored* const __restrict from = static_cast<const Stored*>(partner);
  Stored* const __restrict to = static_cast<Stored*>(image);
  for (size_t i = 0; i < count; ++i)
    to[i] = Items::write(Items::read(to[i]) * own + Items::read(from[i]) * other);
}

// MixUp's weighted sum of two finished images. `share` is the weight of `image`.
void mix_items(ItemType type, const void* partner, double share, size_t count, void* image) {
  const auto mix = with_items(type, [](auto items) { return mix_items_as<decltype(items)>; });
  mix(partner, share, count, image);
}
