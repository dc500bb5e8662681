// The first visit to a file: one pass over the whole scan that checks it and notes checkpoints.

class Walker {
 public:
  Walker(const HuffmanTables& tables, const uint8_t* stream) : tables_(tables), stream_(stream) {
    seek(0);
  }

  size_t bit() const { return 8 * next_byte_ - held_; }

  void seek(size_t byte) {
    next_byte_ = byte;
    bits_ = held_ = 0;
    top_up();
  }

  // Passes over one block and returns its DC difference.
  STOKER_INLINE int skip_block(int component) {
    const Entry first =
        look_up(tables_.selector(component, HuffmanTables::kStart), component, true);
    const auto dc =
        static_cast<int16_t>(first.advance > 1 ? first.leading : last_value(first, bits_));
    int place = consume(first, -1);
    const Selector body = tables_.selector(component, HuffmanTables::kBody);
    while (place < HuffmanTables::kFirstEndPlace - 1) {
      place = consume(look_up(body, component, false), place);
    }
    while (place < kBlockSize - 1) {
      const Selector end = tables_.selector(component, HuffmanTables::kEnd);
      place = consume(look_up(end, component, false), place);
    }
    if (place >= kBlockSize) throw Declined{"damaged JPEG scan"};
    return dc;
  }

 private:
  STOKER_INLINE Entry look_up(Selector selector, int component, bool dc) {
    // The key is taken from the bits left over, so the top-up is off the critical path.
    const Entry entry = tables_.look_up(selector, bits_);
    top_up();
    if (entry.shift == 0) [[unlikely]] {
      return decode_long_symbol(tables_.code(component, dc), dc, bits_);
    }
    return entry;
  }

  STOKER_INLINE int consume(const Entry& entry, int place) {
    bits_ <<= bits_used(entry);
    held_ -= bits_used(entry);
    return (place + entry.advance) | static_cast<int>(end_mask(entry));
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
  uint64_t bits_;
  uint64_t held_;
};

void require_sound(bool condition) {
  if (!condition) throw Declined{"damaged JPEG scan"};
}

// Writes a checkpoint every `spacing` MCUs of each row, and one at the end. Throws Declined at
// anything that libjpeg would have to repair, since we do not copy its repairs.
void walk_scan(const Header& header, const HuffmanTables& tables, const ScanData& scan, int spacing,
               Checkpoint* checkpoints) {
  Walker walker(tables, scan.bytes.data());
  std::array<int, kMaxComponents> dc{};
  size_t restarts = 0;
  int until_restart = header.restart_interval ? header.restart_interval : INT32_MAX;
  for (int row = 0; row < header.mcus.height; ++row) {
    for (int column = 0, next_noted = 0; column < header.mcus.width; ++column, --until_restart) {
      if (until_restart == 0) {
        require_sound(restarts < scan.restarts.size() &&
                      scan.restarts[restarts] == (walker.bit() + 7) / 8);
        walker.seek(scan.restarts[restarts++]);
        dc = {};
        until_restart = header.restart_interval;
      }
      if (column == next_noted) {
        *checkpoints++ = {walker.bit(), dc[0], dc[1], dc[2]};
        next_noted += spacing;
      }
      for (int block = 0; block < header.mcu_blocks; ++block) {
        const int component = header.block_component[block];
        dc[component] += walker.skip_block(component);
        require_sound(std::abs(dc[component]) <= Checkpoint::kMaxDc);
      }
      require_sound(walker.bit() <= 8 * scan.size);
    }
  }
  require_sound(restarts == scan.restarts.size());
  *checkpoints = {walker.bit(), 0, 0, 0};
}
