#pragma once

#include <array>

#include "base/buffer.h"

namespace stoker {

// Row k gives what a byte does to the checksum once k more have followed it.
inline constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320 : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

// The checksum of zip and zlib. It is taken only on a file's first read, so tables are fast
// enough.
inline uint32_t crc32(Bytes bytes) {
  uint32_t crc = ~0u;
  size_t at = 0;
  for (; at + 8 <= bytes.size(); at += 8) {
    uint32_t next = 0;
    for (int i = 0; i < 8; ++i)
      next ^= kCrcTables[7 - i][bytes[at + i] ^ (i < 4 ? uint8_t(crc >> 8 * i) : 0)];
    crc = next;
  }
  for (; at < bytes.size(); ++at) crc = (crc >> 8) ^ kCrcTables[0][bytes[at] ^ uint8_t(crc)];
  return ~crc;
}

}  // namespace stoker
