// The blur kernels: Pillow's three box blurs along each axis, and a convolution in floats.

// Returns (box * weight + outer * outer_weight + 2^23) >> 24 for vectors of words. As in a resize,
// each weight is split as high * 2^16 + low. The sum of the high parts may wrap around, since the
// whole fits an unsigned word.
class BoxWeights {
 public:
  explicit BoxWeights(BoxFilter filter)
      : low_{static_cast<int16_t>(filter.weight), static_cast<int16_t>(filter.outer_weight)},
        high_(static_cast<uint16_t>((filter.weight + 32768) >> 16)),
        outer_high_(static_cast<uint16_t>((filter.outer_weight + 32768) >> 16)) {}

  STOKER_INLINE U16s operator()(U16s box, U16s outer) const {
    const Sums low = add_dot(splat_sums(1 << 23), pair_words(Vec(box), Vec(outer)), low_);
    return (U16s(narrow<16>(low)) + box * high_ + outer * outer_high_) >> 8;
  }

 private:
  WordWeights low_;
  uint16_t high_, outer_high_;
};

// Blurs one line. `taps` are the lines, or the shifts of one line, that the box and its two outer
// pixels cover.
template <size_t kTaps>
STOKER_INLINE void box_blur_line(const std::array<const uint16_t*, kTaps> taps,
                                 const BoxWeights weigh, int count, uint16_t* to) {
  for (int x = 0; x < count; x += kVectorWords) {
    U16s box = U16s(load(taps[1] + x));
    STOKER_UNROLL
    for (size_t i = 2; i + 1 < kTaps; ++i) box += U16s(load(taps[i] + x));
    store(to + x, Vec(weigh(box, U16s(load(taps[0] + x)) + U16s(load(taps[kTaps - 1] + x)))));
  }
}

STOKER_INLINE void widen_line(const uint8_t* __restrict from, int count, uint16_t* __restrict to) {
  for (int x = 0; x < count; ++x) to[x] = from[x];
}

template <class T>
STOKER_INLINE void narrow_line(const T* __restrict from, int count, uint8_t* __restrict to) {
  for (int x = 0; x < count; ++x) to[x] = static_cast<uint8_t>(from[x]);
}

// Does all six passes of a small box on one channel. Levels stay in words between the passes, and
// rows stream through them, so the work stays in the first-level cache.
template <int kReach>
class SmallBoxBlur {
 public:
  SmallBoxBlur(BoxFilter filter, Size size, Buffer<uint16_t>& scratch)
      : weights_(filter),
        size_(size),
        stride_(round_up(size.width, kVectorBytes) + kVectorBytes),
        lines_(scratch.reserve(size_t(stride_) * (kStages * kRing + 1))) {}

  // Stage 0 holds the input. Stages 1 to 3 hold the passes across, each a row behind the last so
  // that shifted loads need not wait for stores. Stages 4 and 5 hold the first two passes down.
  void run(const Image image, int channel) const {
    const auto [width, height] = size_;
    const auto has_row = [&](int y) { return y >= 0 && y < height; };
    uint16_t* const result = line(kStages, 0);
    for (int newest = 0; newest < height + 3 + 3 * kOuter; ++newest) {
      int y = newest;
      if (has_row(y)) {
        widen_line(image.line(y, channel), round_up(width, kVectorBytes), line(0, y));
        repeat_edges(line(0, y));
      }
      for (int stage = 1; stage <= 3; ++stage) {
        if (has_row(--y)) blur_across(line(stage - 1, y), line(stage, y));
      }
      if (has_row(y -= kOuter)) blur_down(3, y, line(4, y));
      if (has_row(y -= kOuter)) blur_down(4, y, line(5, y));
      if (has_row(y -= kOuter)) {
        blur_down(5, y, result);
        narrow_line(result, width, image.line(y, channel));
      }
    }
  }

 private:
  static constexpr int kOuter = kReach + 1;  // The distance of the outer pixels.
  static constexpr int kTaps = 2 * kOuter + 1;
  static constexpr int kRing = std::bit_ceil(unsigned{kTaps});
  static constexpr int kStages = 6;
  using Taps = std::array<const uint16_t*, kTaps>;

  STOKER_INLINE uint16_t* line(int stage, int y) const {
    return lines_ + (stage * kRing + (y & (kRing - 1))) * stride_;
  }

  STOKER_INLINE void repeat_edges(uint16_t* line) const {
    std::fill_n(line - kOuter, kOuter, uint16_t{line[0]});
    std::fill_n(line + size_.width, kOuter, uint16_t{line[size_.width - 1]});
  }

  STOKER_INLINE void blur_across(const uint16_t* from, uint16_t* to) const {
    Taps taps;
    for (int i = 0; i < kTaps; ++i) taps[i] = from + i - kOuter;
    box_blur_line(taps, weights_, size_.width, to);
    repeat_edges(to);
  }

  STOKER_INLINE void blur_down(int stage, int y, uint16_t* to) const {
    Taps taps;
    for (int i = 0; i < kTaps; ++i)
      taps[i] = line(stage, std::clamp(y + i - kOuter, 0, size_.height - 1));
    box_blur_line(taps, weights_, size_.width, to);
  }

  BoxWeights weights_;
  Size size_;
  ptrdiff_t stride_;
  uint16_t* lines_;
};

template <int kReach>
void small_box_blur(BoxFilter filter, Image image, BlurScratch& scratch) {
  const SmallBoxBlur<kReach> blur(filter, image.size, scratch.words);
  for (int c = 0; c < image.channels; ++c) blur.run(image, c);
}

// One vertical pass of a box of any size, by running sums. `sums` has room for a line.
void box_blur_down(Image from, const BoxFilter filter, uint32_t* __restrict sums, Image to) {
  const int reach = filter.reach, width = from.size.width, last = from.size.height - 1;
  for (int c = 0; c < from.channels; ++c) {
    std::fill_n(sums, width, 0);
    for (int y = -reach - 1; y < reach; ++y) {
      const uint8_t* const line = from.line(std::clamp(y, 0, last), c);
      for (int x = 0; x < width; ++x) sums[x] += line[x];
    }
    for (int y = 0; y <= last; ++y) {
      const uint8_t* const before = from.line(std::max(y - reach - 1, 0), c);
      const uint8_t* const entering = from.line(std::min(y + reach, last), c);
      const uint8_t* const after = from.line(std::min(y + reach + 1, last), c);
      uint8_t* const __restrict line = to.line(y, c);
      for (int x = 0; x < width; ++x) {
        sums[x] += entering[x] - before[x];
        const uint32_t outer = before[x] + after[x];
        line[x] = (sums[x] * filter.weight + outer * filter.outer_weight + (1 << 23)) >> 24;
      }
    }
  }
}

// Transposes `from`, and blurs its columns three times. The result is in the second buffer.
Image box_blur_transposed(Image from, BoxFilter filter, BlurScratch& scratch) {
  const Image turned = allocate_image(scratch.first, from.size.transposed(), from.channels);
  transpose_image(from, turned);
  const Image to = allocate_image(scratch.second, turned.size, from.channels);
  uint32_t* const sums = scratch.sums.reserve(turned.size.width);
  box_blur_down(turned, filter, sums, to);
  box_blur_down(to, filter, sums, turned);
  box_blur_down(turned, filter, sums, to);
  return to;
}

// Applies the filter three times across and three times down, in place. Edges repeat.
void box_blur(BoxFilter filter, Image image, BlurScratch& scratch) {
  if (filter.reach == 0) return small_box_blur<0>(filter, image, scratch);
  if (filter.reach == 1) return small_box_blur<1>(filter, image, scratch);
  if (filter.reach == 2) return small_box_blur<2>(filter, image, scratch);
  const Image across = box_blur_transposed(image, filter, scratch);
  copy_image(box_blur_transposed(across, filter, scratch), image);
}

// A convolution works on this many vectors at once, so that their additions overlap.
constexpr int kConvolvedVectors = kVectorBytes / kVectorFloats;

// `tap(i)` is the first of the values at a distance of i, which may be negative.
template <class Tap>
STOKER_INLINE void weigh_taps(std::span<const float> weights, Tap tap,
                              Floats (&sums)[kConvolvedVectors]) {
  STOKER_UNROLL
  for (int v = 0; v < kConvolvedVectors; ++v)
    sums[v] = weights[0] * load_floats(tap(0) + v * kVectorFloats);
  for (ptrdiff_t i = 1; i < std::ssize(weights); ++i) {
    STOKER_UNROLL
    for (int v = 0, x = 0; v < kConvolvedVectors; ++v, x += kVectorFloats)
      sums[v] += weights[i] * (load_floats(tap(-i) + x) + load_floats(tap(i) + x));
  }
}

STOKER_INLINE void convolve_down(const float* const* centre, std::span<const float> weights,
                                 int count, float* to) {
  for (int x = 0; x < count; x += kVectorBytes) {
    Floats sums[kConvolvedVectors];
    weigh_taps(weights, [&](ptrdiff_t i) { return centre[i] + x; }, sums);
    STOKER_UNROLL
    for (int v = 0; v < kConvolvedVectors; ++v) store(to + x + v * kVectorFloats, Vec(sums[v]));
  }
}

// Adding this rounds a level to the nearest, halves to even, and leaves it in the low byte.
constexpr float kRounder = 0x1p23f;

// Finishes the line of `place`, and lists its values that are too close to call.
STOKER_INLINE void convolve_across(const float* centre, const Convolution& convolution, int count,
                                   BlurScratch::Place place, BlurScratch& scratch, uint32_t* to) {
  const std::span<const float> weights = convolution.across;
  const float sure = 0.5f - convolution.error, limit = sure > 0 ? sure * sure : -1;
  for (int x = 0; x < count; x += kVectorBytes) {
    Floats sums[kConvolvedVectors];
    weigh_taps(weights, [&](ptrdiff_t i) { return centre + i + x; }, sums);
    STOKER_UNROLL
    for (int v = 0, first = x; v < kConvolvedVectors; ++v, first += kVectorFloats) {
      const Floats rounded = sums[v] + kRounder, rest = sums[v] - (rounded - kRounder);
      store(to + first, Vec(rounded));
      const I32s close = rest * rest > limit;
      if (__builtin_expect(!share_bits(Vec(close), Vec(close)), true)) continue;
      for (int i = 0; i < std::min(kVectorFloats, count - first); ++i) {
        if (close[i]) scratch.close_calls.push_back({first + i, place.y, place.channel});
      }
    }
  }
}

// Sums the whole rectangle at each of `places`, several at once to hide the latency of each sum.
void settle_close_calls(Image from, const Convolution& convolution,
                        std::span<const BlurScratch::Place> places, Image to) {
  constexpr size_t kTogether = 8;
  for (size_t done = 0; done < places.size(); done += kTogether) {
    const uint8_t* corners[kTogether];
    float sums[kTogether] = {};
    for (size_t i = 0; i < kTogether; ++i) {
      const auto [x, y, channel] = places[std::min(done + i, places.size() - 1)];
      corners[i] = from.line(y, channel) + x;
    }
    const float* weight = convolution.rectangle.data();
    for (int y = 0; y < convolution.rectangle_size.height; ++y) {
      for (int x = 0; x < convolution.rectangle_size.width; ++x, ++weight) {
        STOKER_UNROLL
        for (size_t i = 0; i < kTogether; ++i)
          sums[i] = __builtin_fmaf(corners[i][y * from.row_stride + x], *weight, sums[i]);
      }
    }
    for (size_t i = 0; i < std::min(kTogether, places.size() - done); ++i) {
      const auto [x, y, channel] = places[done + i];
      to.line(y, channel)[x] = static_cast<uint8_t>(std::bit_cast<uint32_t>(sums[i] + kRounder));
    }
  }
}

STOKER_INLINE void levels_to_floats(const uint8_t* __restrict from, int count,
                                    float* __restrict to) {
  if constexpr (kLanes == 1) return void(std::copy_n(from, count, to));
  for (int x = 0; x < count; x += kVectorFloats) store(to + x, Vec(load_as_floats(from + x)));
}

// `from` is larger than `to` by the same margin on opposite sides. That is half the rectangle, if
// there is one, and at least the reach of the weights. The weights must sum to one.
void convolve(const Image from, const Convolution& convolution, BlurScratch& scratch,
              const Image to) {
  const int across = int(convolution.across.size()) - 1, down = int(convolution.down.size()) - 1;
  const int left = (from.size.width - to.size.width) / 2 - across;
  const int top = (from.size.height - to.size.height) / 2 - down;
  const int rows = 2 * down + 1, width = round_up(to.size.width, kVectorBytes);
  const int stride = width + round_up(2 * across, kVectorBytes);
  float* const ring = scratch.lines.reserve(size_t(rows + 1) * stride);
  float* const columns = ring + size_t(rows) * stride;
  uint32_t* const levels = scratch.sums.reserve(width);
  // The ring's lines are listed twice, so that the list of any window is in one piece.
  scratch.window.resize(2 * rows);
  for (int i = 0; i < 2 * rows; ++i) scratch.window[i] = ring + size_t(i % rows) * stride;
  for (int c = 0; c < to.channels; ++c) {
    for (int y = -2 * down, slot = 0; y < to.size.height; ++y) {
      levels_to_floats(from.line(top + y + 2 * down, c) + left, stride,
                       ring + size_t(slot) * stride);
      if (++slot == rows) slot = 0;
      if (y < 0) continue;
      convolve_down(&scratch.window[slot + down], convolution.down, stride, columns);
      convolve_across(columns + across, convolution, to.size.width, {0, y, c}, scratch, levels);
      narrow_line(levels, to.size.width, to.line(y, c));
      if (scratch.close_calls.size() < 1024) continue;
      settle_close_calls(from, convolution, scratch.close_calls, to);
      scratch.close_calls.clear();
    }
  }
  settle_close_calls(from, convolution, scratch.close_calls, to);
  scratch.close_calls.clear();
}
