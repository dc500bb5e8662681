// The passes of both blurs.

// One vertical pass of Pillow's box blur, whose fractional radius weighs in the two rows just
// outside the box. Edges repeat. `sums` has room for a line.
void box_blur_down(Image from, float radius, uint32_t* __restrict sums, Image to) {
  const int whole = static_cast<int>(radius), width = from.size.width, last = from.size.height - 1;
  const auto weight = static_cast<uint32_t>((1 << 24) / (radius * 2 + 1));
  const uint32_t outer_weight = ((1 << 24) - (whole * 2 + 1) * weight) / 2;
  for (int c = 0; c < kChannels; ++c) {
    std::fill_n(sums, width, 0);
    for (int y = -whole - 1; y < whole; ++y) {
      const uint8_t* const line = from.line(std::clamp(y, 0, last), c);
      for (int x = 0; x < width; ++x) sums[x] += line[x];
    }
    for (int y = 0; y <= last; ++y) {
      const uint8_t* const before = from.line(std::max(y - whole - 1, 0), c);
      const uint8_t* const entering = from.line(std::min(y + whole, last), c);
      const uint8_t* const after = from.line(std::min(y + whole + 1, last), c);
      uint8_t* const __restrict line = to.line(y, c);
      for (int x = 0; x < width; ++x) {
        sums[x] += entering[x] - before[x];
        line[x] = (sums[x] * weight + (before[x] + after[x]) * outer_weight + (1 << 23)) >> 24;
      }
    }
  }
}

// weights[i] is for the taps at a distance of i, on both sides.
template <class T>
STOKER_INLINE void convolve(const T* centre, ptrdiff_t step, std::span<const float> weights,
                            int count, float* __restrict to) {
  for (int x = 0; x < count; ++x) to[x] = weights[0] * centre[x];
  for (ptrdiff_t i = 1; i < std::ssize(weights); ++i) {
    const T *before = centre - i * step, *after = centre + i * step;
    const float weight = weights[i];
    for (int x = 0; x < count; ++x) to[x] += weight * (before[x] + after[x]);
  }
}

// `from` is larger than `to` by the reach of the weights on every side.
void gaussian_blur(Image from, std::span<const float> across, std::span<const float> down,
                   Buffer<float>& scratch, Image to) {
  const int padded_width = round_up(from.size.width, kVectorBytes), width = to.size.width;
  float* const columns = scratch.reserve(size_t(padded_width) + width);
  float* const values = columns + padded_width;
  for (int y = 0; y < to.size.height; ++y) {
    for (int c = 0; c < kChannels; ++c) {
      convolve(from.line(y + int(down.size()) - 1, c), from.row_stride, down, padded_width,
               columns);
      convolve(columns + across.size() - 1, 1, across, width, values);
      uint8_t* const __restrict line = to.line(y, c);
      for (int x = 0; x < width; ++x) line[x] = clip_to_level(int(std::nearbyint(values[x])));
    }
  }
}
