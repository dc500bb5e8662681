// Writes a finished image into a batch. Nothing outside the image is touched, since other threads
// are writing its neighbours.

void write_bytes(Image from, bool channels_last, uint8_t* to) {
  const size_t width = from.size.width;
  if (channels_last) {
    for (int y = 0; y < from.size.height; ++y, to += kChannels * width) join_channels(from, y, to);
    return;
  }
  for (int c = 0; c < kChannels; ++c) {
    for (int y = 0; y < from.size.height; ++y, to += width) std::memcpy(to, from.line(y, c), width);
  }
}

template <class Item>
void write_items(Image from, const OutputFormat& format, Item* __restrict to) {
  Item table[kChannels][256];
  std::memcpy(table, format.table.data(), sizeof table);
  if (format.channels_last) {
    for (int y = 0; y < from.size.height; ++y) {
      const uint8_t* row = from.line(y, 0);
      for (int x = 0; x < from.size.width; ++x) {
        for (int c = 0; c < kChannels; ++c) *to++ = table[c][row[c * from.line_stride + x]];
      }
    }
    return;
  }
  for (int c = 0; c < kChannels; ++c) {
    for (int y = 0; y < from.size.height; ++y) {
      const uint8_t* line = from.line(y, c);
      STOKER_UNROLL
      for (int x = 0; x < from.size.width; ++x) *to++ = table[c][line[x]];
    }
  }
}

void write_output(Image from, const OutputFormat& format, void* to) {
  switch (format.item_bytes()) {
    case 2:
      return write_items(from, format, static_cast<uint16_t*>(to));
    case 4:
      return write_items(from, format, static_cast<uint32_t*>(to));
    case 8:
      return write_items(from, format, static_cast<uint64_t*>(to));
    default:
      return write_bytes(from, format.channels_last, static_cast<uint8_t*>(to));
  }
}
