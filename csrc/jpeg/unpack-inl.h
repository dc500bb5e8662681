// Unpacks the blocks that is described above.

// For each byte of a mask: the shuffle that puts its values into the high bytes of their words.
alignas(16) constexpr auto kSpreads = [] {
  std::array<std::array<uint8_t, 16>, 256> spreads{};
  for (int mask = 0; mask < 256; ++mask) {
    uint8_t next = 0;
    for (int i = 0; i < 16; ++i) spreads[mask][i] = i % 2 && (mask >> i / 2 & 1) ? next++ : 0x80;
  }
  return spreads;
}();

// Returns the end of the values.
STOKER_INLINE const uint8_t* spread_values(uint64_t mask, const uint8_t* values, int16_t* block) {
  STOKER_UNROLL
  for (int first = 0; first < kBlockSize; first += 8 * kLanes) {
    const uint8_t *from[kLanes], *spreads[kLanes];
    STOKER_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const int place = first + 8 * lane;
      from[lane] = values + (place ? std::popcount(mask << (64 - place)) : 0);
      spreads[lane] = kSpreads[mask >> place & 255].data();
    }
    store(block + first, shift_right16<8>(shuffle(load_lanes(from, 0), load_lanes(spreads, 0))));
  }
  return values + std::popcount(mask);
}

STOKER_INLINE const uint8_t* unpack_block(const uint8_t* head_at, const uint8_t* body,
                                          int16_t* block) {
  packed::Head head;
  uint64_t mask;
  std::memcpy(&head, head_at, sizeof head);
  std::memcpy(&mask, body, sizeof mask);
  const int length = head & ((1 << packed::kLengthBits) - 1);
  mask &= (uint64_t{1} << 4 * length << 4 * length) - 1;
  body = spread_values(mask & ~uint64_t{1}, body + length, block);
  block[0] = head >> packed::kLengthBits;
  for (bool more = mask & 1; more; body += packed::kOutlierBytes) {
    more = body[0] & packed::kMoreOutliers;
    std::memcpy(block + body[0] % kBlockSize, body + 1, sizeof *block);
  }
  return body;
}

// The first `count` blocks from a tile on. Meanwhile `following` is fetched from memory.
void unpack_blocks(const uint8_t* tile, int tile_blocks, int count, Bytes following, int16_t* to) {
  const size_t step = divide_up<size_t>(following.size(), count);
  const uint8_t* ahead = following.data();
  for (; count > 0; count -= tile_blocks) {
    const uint8_t* body = tile + tile_blocks * sizeof(packed::Head);
    for (int i = 0; i < std::min(count, tile_blocks); ++i, to += kBlockSize, ahead += step) {
      __builtin_prefetch(ahead);
      body = unpack_block(tile + i * sizeof(packed::Head), body, to);
    }
    tile = body;
  }
}
