// The four kinds of scan in a progressive JPEG, a row of MCUs at a time.
//
// Whatever the bits and the place are, it writes only the row's blocks, and it checks that it is
// inside the scan before each MCU. It declines anything that libjpeg would have to repair.

// It works on a copy of the place, which the compiler can keep in registers.
class ScanDecoder {
 public:
  STOKER_INLINE explicit ScanDecoder(const ScanReader& reader)
      : reader_(reader),
        stream_(reader.data.bytes.data()),
        places_(reader.scan->places),
        low_bit_(reader.scan->low_bit),
        at_(reader.place) {}

  STOKER_INLINE ScanReader::Place place() const { return at_; }

  // What a restart interval counts are MCUs, or the blocks of a scan that has one component.
  STOKER_INLINE void begin_row(int first_unit) {
    const int interval = reader_.scan->restart_interval;
    const int started = interval ? std::max(1, divide_up(first_unit, interval)) : 1;
    restarts_ = started - 1;
    until_restart_ = interval ? started * interval - first_unit : INT32_MAX;
    check_inside();
  }

  STOKER_INLINE void begin_unit() {
    if (until_restart_-- > 0) return;
    const std::vector<uint32_t>& restarts = reader_.data.restarts;
    require_valid(restarts_ < restarts.size() && restarts[restarts_] == (at_.bit + 7) / 8);
    at_ = {.bit = size_t{8} * restarts[restarts_++]};
    until_restart_ = reader_.scan->restart_interval - 1;
  }

  STOKER_INLINE void check_inside() const { require_valid(at_.bit <= 8 * reader_.data.size); }

  STOKER_INLINE void check_no_restart_is_left() const {
    require_valid(restarts_ == reader_.data.restarts.size());
  }

  // `member` counts the scan's own components.
  STOKER_INLINE void start_dc(int member, int16_t* block) {
    const int size = next_symbol(reader_.codes[member]);
    const int dc = at_.dc[member] += size ? next_value(size) : 0;
    require_valid(std::abs(dc) <= Checkpoint::kMaxDc);
    block[0] = static_cast<int16_t>(dc * (1 << low_bit_));
  }

  STOKER_INLINE void refine_dc(int16_t* block) {
    bits_ = read_bits(stream_, at_.bit);
    block[0] |= static_cast<int16_t>(next_bits(1) << low_bit_);
  }

  STOKER_INLINE void start_ac(int16_t* block, uint64_t& nonzero) {
    if (at_.empty_blocks > 0) return void(--at_.empty_blocks);
    uint64_t found = nonzero;
    for (int place = places_.begin; place < places_.end; ++place) {
      const int symbol = next_symbol(reader_.codes[0]), run = symbol >> 4, size = symbol & 15;
      place += run;
      if (size != 0) {
        require_valid(place < places_.end && size + low_bit_ < 15);
        block[place] = static_cast<int16_t>(next_value(size) * (1 << low_bit_));
        found |= uint64_t{1} << place;
      } else if (run != 15) {
        at_.empty_blocks = next_run(run) - 1;
        break;
      }
    }
    nonzero = found;
  }

  // A run counts only places that are still zero. Each of the others that it passes has one bit in
  // the stream, and these are gathered, to be applied together.
  STOKER_INLINE void refine_ac(int16_t* block, uint64_t& nonzero) {
    const uint64_t band = ~uint64_t{0} >> (64 - places_.size()) << places_.begin;
    const uint64_t known = nonzero & band;
    uint64_t ahead = band, found = nonzero, corrections = 0;
    while (ahead != 0 && at_.empty_blocks <= 0) {
      const int symbol = next_symbol(reader_.codes[0]), run = symbol >> 4, size = symbol & 15;
      if (size == 0 && run != 15) {
        at_.empty_blocks = next_run(run);
        break;
      }
      const uint64_t zeros = without_lowest(ahead & ~known, run), reached = zeros ^ (zeros - 1);
      require_valid(zeros != 0 && size <= 1);
      const int sign = 2 * static_cast<int>(next_bits(size)) - size;
      block[std::countr_zero(zeros)] = static_cast<int16_t>(sign * (1 << low_bit_));
      found |= size ? zeros & reached : 0;
      gather(std::popcount(known & ahead & reached), corrections);
      ahead &= ~reached;
    }
    at_.empty_blocks -= at_.empty_blocks > 0;
    gather(std::popcount(known & ahead), corrections);
    correct(block, known, corrections);
    nonzero = found;
  }

 private:
  STOKER_INLINE int next_symbol(const TabledCode& code) {
    bits_ = read_bits(stream_, at_.bit);
    const TabledCode::Symbol symbol = code.symbols[bits_ >> (64 - TabledCode::kKeyBits)];
    if (symbol.length == 0) [[unlikely]] {
      const CodeWord word = search_code(code.code, bits_);
      next_bits(word.length);
      return word.symbol;
    }
    next_bits(symbol.length);
    return symbol.value;
  }

  // Takes the next bits from those that were read for the symbol before them.
  STOKER_INLINE uint64_t next_bits(int count) {
    const uint64_t taken = bits_ >> 1 >> (63 - count);
    bits_ <<= count;
    at_.bit += count;
    return taken;
  }

  STOKER_INLINE int next_value(int size) {
    const int negative = static_cast<int>(static_cast<int64_t>(~bits_) >> 63);
    return static_cast<int>(next_bits(size)) + (negative & (1 - (1 << size)));
  }

  STOKER_INLINE int next_run(int size) { return (1 << size) + static_cast<int>(next_bits(size)); }

  // The usual counts take no branch.
  static STOKER_INLINE uint64_t without_lowest(uint64_t bits, int count) {
    uint64_t fewer[4] = {bits};
    STOKER_UNROLL
    for (int i = 1; i < 4; ++i) fewer[i] = fewer[i - 1] & (fewer[i - 1] - 1);
    bits = fewer[std::min(count, 3)];
    for (; count > 3; --count) bits &= bits - 1;
    return bits;
  }

  STOKER_INLINE void gather(int count, uint64_t& gathered) {
    if (count > 32) [[unlikely]] {
      bits_ = read_bits(stream_, at_.bit);
      gathered = gathered << 32 | next_bits(32);
      count -= 32;
    }
    bits_ = read_bits(stream_, at_.bit);
    gathered = gathered << count | next_bits(count);
  }

  // A set bit moves its coefficient away from zero. The lowest is that of the last place.
  STOKER_INLINE void correct(int16_t* block, uint64_t places, uint64_t corrections) const {
    if (corrections == 0) return;
    for (corrections <<= 64 - std::popcount(places); corrections != 0; corrections <<= 1) {
      int16_t& value = block[std::countr_zero(places)];
      const int step = static_cast<int>(corrections >> 63) << low_bit_, sign = value >> 15;
      value = static_cast<int16_t>(value + ((step ^ sign) - sign));
      places &= places - 1;
    }
  }

  const ScanReader& reader_;
  const uint8_t* stream_;
  const Range places_;
  const int low_bit_;
  ScanReader::Place at_;
  uint64_t bits_ = 0;
  size_t restarts_ = 0;  // that have been passed
  int until_restart_ = 0;
};

STOKER_INLINE void decode_interleaved(const Header& header, const Scan& scan, ScanDecoder& decoder,
                                      const McuRow row) {
  decoder.begin_row(row.number * header.mcus.width);
  for (int mcu = 0; mcu < row.mcus; ++mcu) {
    decoder.begin_unit();
    for (int member = 0; member < scan.component_count; ++member) {
      const int c = scan.components[member];
      int16_t* block =
          row.blocks + (mcu * header.mcu_blocks + header.first_block_of(c)) * kBlockSize;
      for (int i = 0; i < header.components[c].block_count(); ++i, block += kBlockSize)
        scan.refines ? decoder.refine_dc(block) : decoder.start_dc(member, block);
    }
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
      const int number = (x >> shift) * mcu_blocks + first + (x & shift);
      int16_t* const block = row.blocks + number * kBlockSize;
      decoder.begin_unit();
      if (kIsDc) {
        kRefines ? decoder.refine_dc(block) : decoder.start_dc(0, block);
      } else {
        uint64_t& nonzero = row.nonzero[number];
        kRefines ? decoder.refine_ac(block, nonzero) : decoder.start_ac(block, nonzero);
      }
      decoder.check_inside();
    }
  }
}

// Only a row that is one block high may be left before its end.
void decode_scan_row(const Header& header, ScanReader& reader, McuRow row) {
  const Scan& scan = *reader.scan;
  const int component = scan.components[0];
  ScanDecoder decoder(reader);
  if (scan.component_count > 1) {
    decode_interleaved(header, scan, decoder, row);
  } else if (scan.places.begin == 0) {
    scan.refines ? decode_alone<true, true>(header, component, decoder, row)
                 : decode_alone<true, false>(header, component, decoder, row);
  } else {
    scan.refines ? decode_alone<false, true>(header, component, decoder, row)
                 : decode_alone<false, false>(header, component, decoder, row);
  }
  reader.place = decoder.place();
  if (row.number + 1 == header.mcus.height && row.mcus == header.mcus.width)
    decoder.check_no_restart_is_left();
}
