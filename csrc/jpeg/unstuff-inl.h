// Copies coded bytes without the zero that is stuffed after each 0xFF. It stops at an 0xFF that is
// not followed by a zero, or else after `wanted` bytes and up to a vector more. `removed` may be
// null.
Unstuffed unstuff(Bytes coded, size_t wanted, uint8_t* to, StuffedBytes* removed) {
  size_t read = 0;
  while (read < wanted) {
    size_t plain = 0;
    if (read + sizeof(Group) <= coded.size()) [[likely]] {
      Group bytes;
      std::memcpy(&bytes, &coded[read], sizeof bytes);
      std::memcpy(to, &bytes, sizeof bytes);
      plain = bytes_before_ones(bytes);
    } else if ((*to = coded[read]) != 0xFF) {
      ++read, ++to;
      continue;
    }
    // A constant step keeps the next load from waiting for this one.
    if (plain == sizeof(Group)) [[likely]] {
      read += sizeof(Group), to += sizeof(Group);
      continue;
    }
    read += plain, to += plain;
    if (read + 1 == coded.size() || coded[read + 1] != 0) break;
    read += 2, ++to;
    if (removed) removed->places.push_back(static_cast<uint32_t>(to - removed->start));
  }
  return {read, to};
}
