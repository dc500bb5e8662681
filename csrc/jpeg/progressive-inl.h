// The four kinds of scan in a progressive JPEG, a row of MCUs at a time.
//
// Whatever the bits and the place are, it writes only the row's blocks, and it checks that it is
// inside the scan before each MCU. It declines anything that libjpeg would have to repair.

// For each byte of a mask of places: the places that are set, in order.
constexpr auto kSetPlaces = [] {
  std::array<uint64_t, 256> lists{};
  for (int mask = 0; mask < 256; ++mask) {
    for (int i = 7; i >= 0; --i) lists[mask] = mask >> i & 1 ? lists[mask] << 8 | i : lists[mask];
  }
  return lists;
}();

// For each byte of a mask of places: a word for each place, with the top bit in the first that is
// set, the next bit in the second, and so on.
alignas(16) constexpr auto kBitOfPlace = [] {
  std::array<std::array<uint16_t, 8>, 256> bits{};
  for (int mask = 0; mask < 256; ++mask) {
    for (int i = 0, next = 0x8000; i < 8; ++i) {
      if (mask >> i & 1) bits[mask][i] = static_cast<uint16_t>(std::exchange(next, next / 2));
    }
  }
  return bits;
}();

// It works on a copy of the place, which the compiler can keep in registers.
class ScanDecoder {
 public:
  STOKER_INLINE explicit ScanDecoder(const ScanReader& reader)
      : reader_(reader),
        places_(reader.scan->places),
        low_bit_(reader.scan->low_bit),
        bits_(reader.data.bytes.data(), checked(reader, reader.place.bit)),
        empty_blocks_(reader.place.empty_blocks),
        dc_(reader.place.dc) {}

  STOKER_INLINE ScanReader::Place place() const { return {bits_.position(), empty_blocks_, dc_}; }

  // What a restart interval counts are MCUs, or the blocks of a scan that has one component.
  STOKER_INLINE void begin_row(int first_unit) {
    const int interval = reader_.scan->restart_interval;
    const int started = interval ? std::max(1, divide_up(first_unit, interval)) : 1;
    restarts_ = started - 1;
    until_restart_ = interval ? started * interval - first_unit : INT32_MAX;
  }

  STOKER_INLINE void begin_unit() {
    if (until_restart_-- > 0) [[likely]] {
      return;
    }
    const std::vector<uint32_t>& restarts = reader_.data.restarts;
    require_valid(restarts_ < restarts.size() && restarts[restarts_] == (bits_.position() + 7) / 8);
    bits_.seek(size_t{8} * restarts[restarts_++]);
    empty_blocks_ = 0;
    dc_ = {};
    until_restart_ = reader_.scan->restart_interval - 1;
  }

  STOKER_INLINE void check_inside() const { checked(reader_, bits_.position()); }

  STOKER_INLINE void check_no_restart_is_left() const {
    require_valid(restarts_ == reader_.data.restarts.size());
  }

  // `member` counts the scan's own components.
  STOKER_INLINE void start_dc(int member, int16_t* block) {
    Symbol symbol = look_up(reader_.codes[member]);
    if (symbol.total == 0) [[unlikely]] {
      symbol = search(reader_, member, bits_.peek());
    }
    const int dc = dc_[member] += take_value(symbol);
    require_valid(std::abs(dc) <= Checkpoint::kMaxDc);
    block[0] = static_cast<int16_t>(dc * (1 << low_bit_));
  }

  STOKER_INLINE void refine_dc(int16_t* block) {
    bits_.top_up();
    block[0] |= static_cast<int16_t>(bits_.take(1) << low_bit_);
  }

  STOKER_INLINE void start_ac(int16_t* block, uint64_t& nonzero) {
    if (empty_blocks_ > 0) return void(--empty_blocks_);
    uint64_t found = nonzero;
    for (size_t place = places_.begin, end = places_.end; place < end; ++place) {
      Symbol symbol = look_up(reader_.codes[0]);
      if (symbol.total == 0 && !is_long_coefficient(symbol)) {
        bits_.drop(symbol.addend);
        if (symbol.run != 15) {
          empty_blocks_ = take_empty_blocks(symbol) - 1;
          break;
        }
        place += 15;
        continue;
      }
      require_valid((place += symbol.run) < end);
      block[place] = static_cast<int16_t>(take_value(symbol) * (1 << low_bit_));
      found |= uint64_t{1} << place;
    }
    nonzero = found;
  }

  // A run counts only places that are still zero. Each of the others that it passes has one bit in
  // the stream, and these are gathered, to be applied together.
  STOKER_INLINE void refine_ac(int16_t* block, uint64_t& nonzero, bool is_wanted) {
    const uint64_t band = ~uint64_t{0} >> (64 - places_.size()) << places_.begin;
    const uint64_t known = nonzero & band;
    uint64_t corrections = 0, ahead = known;
    if (empty_blocks_ <= 0) {
      uint8_t zeros[kBlockSize + 16];
      const size_t count = list_places(band & ~known, zeros), end = places_.end;
      uint64_t found = nonzero;
      size_t next_place = places_.begin;
      const uint8_t *next_zero = zeros, *const last_zero = zeros + count;
      // Returns the place of the zero that follows the run.
      const auto pass_zeros = [&](size_t run) __attribute__((always_inline)) {
        require_valid((next_zero += run) < last_zero);
        const size_t place = *next_zero++;
        gather(place - (std::exchange(next_place, place + 1) + run), corrections);
        return place;
      };
      while (next_place < end) {
        Symbol symbol = look_up(reader_.codes[0]);
        if (symbol.total == 0 && !is_long_coefficient(symbol)) {
          bits_.drop(symbol.addend);
          if (symbol.run != 15) {
            empty_blocks_ = take_empty_blocks(symbol);
            break;
          }
          pass_zeros(15);
          continue;
        }
        const int value = take_value(symbol) * (1 << low_bit_);
        const size_t place = pass_zeros(symbol.run);
        block[place] = static_cast<int16_t>(value);
        found |= uint64_t{1} << place;
      }
      ahead = next_place < end ? known >> next_place : 0;
      nonzero = found;
    }
    empty_blocks_ -= empty_blocks_ > 0;
    bits_.top_up();
    gather(std::popcount(ahead), corrections);
    if (is_wanted && corrections != 0) correct(block, known, corrections);
  }

 private:
  using Symbol = TabledCode::Symbol;

  static STOKER_INLINE size_t checked(const ScanReader& reader, size_t bit) {
    require_valid(bit <= 8 * reader.data.size);
    return bit;
  }

  // The key is taken from the bits left over, so the top-up is off the critical path.
  STOKER_INLINE Symbol look_up(const TabledCode& code) {
    const Symbol& symbol = code.symbols[bits_.peek() >> (64 - TabledCode::kKeyBits)];
    bits_.top_up();
    return {symbol.run, symbol.total, symbol.addend};
  }

  __attribute__((noinline, cold)) static Symbol search(const ScanReader& reader, int member,
                                                       uint64_t bits) {
    const auto [word, length, symbol] = search_code(reader.codes[member].code, bits);
    require_valid((symbol & 15) <= reader.scan->max_size());
    return Symbol::of(word, length, symbol, reader.scan->places.begin == 0,
                      !(bits << length >> 63));
  }

  // Replaces an AC symbol that the table lacks.
  STOKER_INLINE bool is_long_coefficient(Symbol& symbol) const {
    if (symbol.addend == 0) [[unlikely]] {
      symbol = search(reader_, 0, bits_.peek());
    }
    return symbol.total != 0;
  }

  STOKER_INLINE int take_value(Symbol symbol) {
    const uint64_t used = bits_.peek() >> (-symbol.total & 63);
    bits_.drop(symbol.total);
    return static_cast<int16_t>(used + symbol.addend);
  }

  STOKER_INLINE int take_empty_blocks(Symbol symbol) {
    return (1 << symbol.run) + static_cast<int>(bits_.take(symbol.run));
  }

  // Returns how many places are set. It may write eight more.
  static STOKER_INLINE size_t list_places(uint64_t places, uint8_t* list) {
    size_t count = 0;
    STOKER_UNROLL
    for (int first = 0; first < kBlockSize; first += 8) {
      const auto eight = static_cast<uint8_t>(places >> first);
      const uint64_t listed = kSetPlaces[eight] + first * (UINT64_MAX / 255);
      std::memcpy(list + count, &listed, sizeof listed);
      count += std::popcount(eight);
    }
    return count;
  }

  // This follows a top-up and at most one code with its sign, and leaves enough bits for a key.
  STOKER_INLINE void gather(size_t count, uint64_t& gathered) {
    constexpr size_t kAtOnce = BitReader::kAtLeast - kMaxCodeLength - 1 - TabledCode::kKeyBits;
    while (count > kAtOnce) [[unlikely]] {
      gathered = gathered << kAtOnce | bits_.take(kAtOnce);
      bits_.top_up();
      count -= kAtOnce;
    }
    gathered = gathered << count | bits_.take(count);
  }

  // A set bit moves its coefficient away from zero. The lowest is that of the last place.
  STOKER_INLINE void correct(int16_t* block, uint64_t places, uint64_t corrections) const {
    using Words = int16_t __attribute__((vector_size(16)));
    const auto step = static_cast<int16_t>(1 << low_bit_);
    corrections <<= 64 - std::popcount(places);
    STOKER_UNROLL
    for (int first = 0; first < kBlockSize; first += 8) {
      const auto eight = static_cast<uint8_t>(places >> first);
      Words values, bits;
      std::memcpy(&values, block + first, sizeof values);
      std::memcpy(&bits, &kBitOfPlace[eight], sizeof bits);
      const auto next = static_cast<int16_t>(corrections >> 48);
      const Words moves = ~((bits & next) == 0) & step;
      const Words signs = values >> 15;
      values += (moves ^ signs) - signs;
      std::memcpy(block + first, &values, sizeof values);
      corrections <<= std::popcount(eight);
    }
  }

  const ScanReader& reader_;
  const Range places_;
  const int low_bit_;
  BitReader bits_;
  int empty_blocks_;
  std::array<int, kMaxComponents> dc_;
  size_t restarts_ = 0;  // that have been passed
  int until_restart_ = 0;
};

template <bool kRefines>
STOKER_INLINE void decode_interleaved(const Header& header, const Scan& scan, ScanDecoder& decoder,
                                      const McuRow row) {
  struct Block {
    int member, offset;
  } blocks[kMaxMcuBlocks];
  int count = 0;
  for (int member = 0; member < scan.component_count; ++member) {
    const int c = scan.components[member];
    for (int i = 0; i < header.components[c].block_count(); ++i)
      blocks[count++] = {member, (header.first_block_of(c) + i) * kBlockSize};
  }
  decoder.begin_row(row.number * header.mcus.width);
  for (int mcu = 0; mcu < row.mcus; ++mcu) {
    int16_t* const first = row.blocks + mcu * header.mcu_blocks * kBlockSize;
    decoder.begin_unit();
    for (const auto [member, offset] : std::span(blocks, count))
      kRefines ? decoder.refine_dc(first + offset) : decoder.start_dc(member, first + offset);
    decoder.check_inside();
  }
}

// A scan of one component goes through its blocks row by row, and has none outside the picture.
template <bool kIsDc, bool kRefines>
STOKER_INLINE void decode_alone(const Header& header, int component, ScanDecoder& decoder,
                                const McuRow row) {
  const Size own = header.components[component].blocks;
  const int width = divide_up(header.size.width * own.width, header.mcu_size.width);
  const int height = divide_up(header.size.height * own.height, header.mcu_size.height);
  const int count = std::min(width, row.mcus * own.width), shift = own.width - 1;
  const int top = row.number * own.height, mcu_blocks = header.mcu_blocks;
  for (int y = top; y < std::min(top + own.height, height); ++y) {
    const int first = header.first_block_of(component) + (y - top) * own.width;
    decoder.begin_row(y * width);
    for (int x = 0; x < count; ++x) {
      const int mcu = x >> shift, number = mcu * mcu_blocks + first + (x & shift);
      int16_t* const block = row.blocks + number * kBlockSize;
      decoder.begin_unit();
      if (kIsDc) {
        kRefines ? decoder.refine_dc(block) : decoder.start_dc(0, block);
      } else if (kRefines) {
        decoder.refine_ac(block, row.nonzero[number],
                          mcu >= row.wanted.begin && mcu < row.wanted.end);
      } else {
        decoder.start_ac(block, row.nonzero[number]);
      }
      decoder.check_inside();
    }
  }
}

// Each kind of scan is a function of its own, which leaves it more registers.
template <bool kIsDc, bool kRefines>
__attribute__((noinline)) void decode_row_of(const Header& header, ScanReader& reader, McuRow row) {
  const Scan& scan = *reader.scan;
  ScanDecoder decoder(reader);
  if (kIsDc && scan.component_count > 1) {
    decode_interleaved<kRefines>(header, scan, decoder, row);
  } else {
    decode_alone<kIsDc, kRefines>(header, scan.components[0], decoder, row);
  }
  reader.place = decoder.place();
  if (row.number + 1 == header.mcus.height && row.mcus == header.mcus.width)
    decoder.check_no_restart_is_left();
}

// Only a row that is one block high may be left before its end.
void decode_scan_row(const Header& header, ScanReader& reader, McuRow row) {
  const bool refines = reader.scan->refines;
  if (reader.scan->places.begin == 0) {
    (refines ? decode_row_of<true, true> : decode_row_of<true, false>)(header, reader, row);
  } else {
    (refines ? decode_row_of<false, true> : decode_row_of<false, false>)(header, reader, row);
  }
}
