// The first visit to a file: one pass over the whole scan that checks it and notes checkpoints.

constexpr int kBodyBits = HuffmanTables::kKeyBits[HuffmanTables::kBody];
constexpr size_t kBodyKeys = 1 << kBodyBits;
constexpr int kEndOfBlock = 96, kLongCode = 192;

// The body tables cut down to what skipping needs. One stream alone is bound by the latency of a
// lookup, and here that is just a shift, a load and a shift.
struct Strides {
  uint8_t bits[kBodyKeys];
  uint8_t places[kBodyKeys];  // or one of the two markers, which are out of any block's reach
};

void fill_strides(const HuffmanTables& tables, int component, Strides& __restrict strides) {
  const size_t body = tables.selector(component, HuffmanTables::kBody);
  for (size_t key = 0; key < kBodyKeys; ++key) {
    const Entry entry = tables.entry(body + key);
    strides.bits[key] = static_cast<uint8_t>(bits_used(entry));
    strides.places[key] = entry.shift == 0  ? kLongCode
                          : entry.shift < 0 ? kEndOfBlock
                                            : entry.advance;
  }
}

class Walker {
 public:
  Walker(const HuffmanTables& tables, const uint8_t* stream, const Strides* strides)
      : tables_(tables), stream_(stream), strides_(strides) {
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
    int place = skip_body(component, consume(first, -1));
    while (place < kBlockSize - 1) {
      const Selector end = tables_.selector(component, HuffmanTables::kEnd);
      place = consume(look_up(end, component, false), place);
    }
    if (place >= kBlockSize) throw Declined{"damaged JPEG scan"};
    return dc;
  }

 private:
  STOKER_INLINE int skip_body(int component, int place) {
    const Strides& strides = strides_[component];
    while (place < HuffmanTables::kFirstEndPlace - 1) {
      const size_t key = bits_ >> (64 - kBodyBits);
      top_up();
      bits_ <<= strides.bits[key];
      held_ -= strides.bits[key];
      place += strides.places[key];
      if (place >= kLongCode) [[unlikely]] {
        place = consume(decode_long_symbol(tables_.code(component, false), false, bits_),
                        place - kLongCode);
      }
    }
    return place >= kEndOfBlock ? kBlockSize - 1 : place;
  }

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
  const Strides* strides_;
  size_t next_byte_;
  uint64_t bits_;
  uint64_t held_;
};

// Writes a checkpoint every `spacing` MCUs of each row, and one at the end. Throws Declined at
// anything that libjpeg would have to repair, since we do not copy its repairs.
void walk_scan(const Header& header, const HuffmanTables& tables, const ScanData& scan, int spacing,
               Checkpoint* checkpoints) {
  Strides strides[kMaxComponents];
  for (int c = 0; c < header.component_count; ++c) fill_strides(tables, c, strides[c]);
  Walker walker(tables, scan.bytes.data(), strides);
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
