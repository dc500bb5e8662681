// Kernels that treat each channel by itself.

void map_levels(const LevelMap& map, const Image image) {
  for (int c = 0; c < kChannels; ++c) {
    const ByteTable table(map[c].data());
    for (int y = 0; y < image.size.height; ++y) {
      uint8_t* const line = image.line(y, c);
      for (int x = 0; x < image.size.width; x += kVectorBytes)
        store_first(line + x, table.look_up(load(line + x)), image.size.width - x);
    }
  }
}

// From the lowest level to the highest.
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

// Pillow's blend: `image` moves towards `other`.
void blend(Image other, float share, Image image) {
  const Enhancement<Arithmetic::kPillow> enhance(share);
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < kChannels; ++c) {
      const uint8_t* const __restrict from = other.line(y, c);
      uint8_t* const __restrict line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) line[x] = enhance(from[x], line[x]);
    }
  }
}

// `sums` has a float for each level of the image, line by line.
void add_weighted(Image image, float weight, float* __restrict sums) {
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < kChannels; ++c, sums += image.size.width) {
      const uint8_t* const line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) sums[x] += weight * line[x];
    }
  }
}

void truncate_sums(const float* sums, Image image) {
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < kChannels; ++c, sums += image.size.width) {
      uint8_t* const __restrict line = image.line(y, c);
      for (int x = 0; x < image.size.width; ++x) line[x] = clip_to_level(int(sums[x]));
    }
  }
}
