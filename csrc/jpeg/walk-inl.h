// The first read of a file: one pass over the whole scan that checks it and writes checkpoints.

// Passes over blocks one symbol after another, where no speculative decoder has a record.
class Walker {
 public:
  STOKER_INLINE Walker(const HuffmanTables& tables, const uint8_t* stream, size_t bit)
      : tables_(tables), stream_(stream), next_byte_(bit / 8) {
    top_up();
    drop(bit % 8);
  }

  STOKER_INLINE size_t bit() const { return 8 * next_byte_ - held_; }

  STOKER_INLINE void skip_block(int component) {
    int place = skip(component, HuffmanTables::kStart, -1);
    while (place < HuffmanTables::kFirstEndPlace - 1) {
      place = skip(component, HuffmanTables::kBody, place);
    }
    while (place < kBlockSize - 1) place = skip(component, HuffmanTables::kEnd, place);
    require_valid(place < kBlockSize);
  }

 private:
  STOKER_INLINE int skip(int component, HuffmanTables::Part part, int place) {
    // The key is taken from the bits left over, so the top-up is off the critical path.
    const size_t key = bits_ >> (64 - HuffmanTables::kKeyBits[part]);
    Entry entry = tables_.entry(tables_.selector(component, part) + key);
    top_up();
    if (entry.shift == 0) [[unlikely]] {
      const bool dc = part == HuffmanTables::kStart;
      entry = decode_long_symbol(tables_.code(component, dc), dc, bits_);
    }
    drop(bits_used(entry));
    return (place + entry.advance) | static_cast<int>(end_mask(entry));
  }

  STOKER_INLINE void drop(int count) {
    bits_ <<= count;
    held_ -= count;
  }

  // Brings the bits held to 56 or more.
  STOKER_INLINE void top_up() {
    bits_ |= read_bits(stream_, 8 * next_byte_) >> held_;
    next_byte_ += (63 - held_) / 8;
    held_ |= 56;
  }

  const HuffmanTables& tables_;
  const uint8_t* stream_;
  size_t next_byte_;
  uint64_t bits_ = 0;
  uint64_t held_ = 0;
};

// Makes the record of the MCU at `bit`.
__attribute__((noinline)) const uint32_t* walk_mcu(const Header& header,
                                                   const HuffmanTables& tables,
                                                   const uint8_t* stream, size_t bit,
                                                   uint32_t* record) {
  Walker walker(tables, stream, bit);
  record[0] = static_cast<uint32_t>(bit);
  for (int block = 0; block < header.mcu_blocks; ++block) {
    walker.skip_block(header.block_component[block]);
    record[block + 1] = static_cast<uint32_t>(walker.bit());
  }
  return record;
}

// Returns the DC difference of the block that starts with `bits`.
STOKER_INLINE int dc_difference(const HuffmanTables& tables, int component, uint64_t bits) {
  Entry entry = tables.look_up(tables.selector(component, HuffmanTables::kStart), bits);
  if (entry.shift == 0) [[unlikely]] {
    entry = decode_long_symbol(tables.code(component, true), true, bits);
  }
  // It is either the first leading value or the only one, and a branch would guess badly.
  const uint32_t alone = -static_cast<uint32_t>(entry.advance == 1);
  return static_cast<int16_t>(entry.leading | (last_value(entry, bits) & alone));
}

STOKER_INLINE void add_dc_differences(const Header& header, const HuffmanTables& tables,
                                      const uint8_t* stream, const uint32_t* record,
                                      std::array<int, kMaxComponents>& dc) {
  for (int block = 0; block < header.mcu_blocks; ++block) {
    const int component = header.block_component[block];
    dc[component] += dc_difference(tables, component, read_bits(stream, record[block]));
    require_valid(std::abs(dc[component]) <= Checkpoint::kMaxDc);
  }
}

// Writes a checkpoint every `spacing` MCUs of each row, and one at the end. Throws Declined at
// anything that libjpeg would have to repair, since we do not copy its repairs.
void walk_scan(const Header& header, const HuffmanTables& tables, const ScanData& scan, int spacing,
               Checkpoint* checkpoints) {
  const uint8_t* stream = scan.bytes.data();
  McuRecords found(header, tables, scan);
  uint32_t own_record[kMaxMcuBlocks + 1];
  std::array<int, kMaxComponents> dc{};
  size_t bit = 0, restarts = 0;
  int until_restart = header.restart_interval ? header.restart_interval : INT32_MAX;
  for (int row = 0; row < header.mcus.height; ++row) {
    for (int column = 0, next_checkpoint = 0; column < header.mcus.width; ++column) {
      if (until_restart-- == 0) {
        bit = round_up<size_t>(bit, 8);
        require_valid(restarts < scan.restarts.size() && scan.restarts[restarts++] == bit / 8);
        dc = {};
        until_restart = header.restart_interval - 1;
      }
      if (column == next_checkpoint) {
        *checkpoints++ = {bit, dc[0], dc[1], dc[2]};
        next_checkpoint += spacing;
      }
      const uint32_t* record = found.at(bit);
      if (!record) record = walk_mcu(header, tables, stream, bit, own_record);
      add_dc_differences(header, tables, stream, record, dc);
      bit = record[header.mcu_blocks];
      require_valid(bit <= 8 * scan.size);
    }
  }
  require_valid(restarts == scan.restarts.size());
  *checkpoints = {bit, 0, 0, 0};
}
