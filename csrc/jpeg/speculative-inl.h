// Finds the MCUs of a file that has no index yet, by decoding several parts of its scan at once.
//
// One stream is bound by the latency of its lookups, and without an index there is only one. But a
// decoder that starts at a wrong bit soon falls into step with the right one. So speculative
// decoders start all over the scan, take turns as the streams of the lockstep decoder do, and
// record what seem to be MCUs. They skip over symbols without their values, and without branches.
//
// A record says only what follows if an MCU starts at its bit. That is true even where the decoder
// was out of step, and walk_scan uses only the records that it arrives at, so no result is a guess.

// A bit and a place in one number, so that one addition moves both and one store saves both.
// Places are those of a run in the lockstep decoder, plus a block so that none is negative.
struct ScanPosition {
  static constexpr int kPlaceBits = 16;

  static STOKER_INLINE ScanPosition at(size_t bit, int place) {
    return {bit << kPlaceBits | (place + kBlockSize)};
  }

  STOKER_INLINE size_t bit() const { return both >> kPlaceBits; }
  STOKER_INLINE uint16_t raised_place() const { return static_cast<uint16_t>(both); }
  STOKER_INLINE int next_place() const { return raised_place() - kBlockSize + 1; }
  STOKER_INLINE bool ends_block() const { return both % kBlockSize == kBlockSize - 1; }
  STOKER_INLINE bool ends_run() const { return next_place() >= HuffmanTables::kRunEnd; }

  uint64_t both;
};

// The Huffman tables, cut down to how far each entry moves a position.
class SkipTables {
 public:
  explicit SkipTables(const HuffmanTables& tables) : tables_(tables) {
    for (size_t i = 0; i < tables.entries_used(); ++i) {
      const Entry entry = tables.entry(i);
      moves_[i] = move_of(entry);
      lengths_[i] = static_cast<uint8_t>(bits_used(entry));
      end_masks_[i] = static_cast<uint8_t>(end_mask(entry));
    }
    for (int place = 0; place < HuffmanTables::kRunEnd + kBlockSize; ++place) {
      selectors_[place - 1 + kBlockSize] = tables.selector_at(place);
    }
  }

  // At a long code, or the end of the run, it changes nothing and returns false.
  STOKER_INLINE bool step(ScanPosition& position, uint64_t& bits) const {
    const size_t selector = selectors_[position.raised_place()];
    const size_t key = (bits >> (selector & 63)) + selector;
    position.both = (position.both + moves_[key]) | end_masks_[key];
    bits <<= lengths_[key];
    return lengths_[key] != 0;
  }

  // Returns false if the bits are not a code.
  STOKER_INLINE bool step_long_code(ScanPosition& position, uint64_t bits) const {
    const Code& code =
        tables_.code(tables_.component_at(position.next_place()), position.ends_block());
    if (!starts_with_code(code, bits)) return false;
    const Entry entry = decode_long_symbol(code, position.ends_block(), bits);
    position.both = (position.both + move_of(entry)) | end_mask(entry);
    return true;
  }

 private:
  static STOKER_INLINE uint32_t move_of(const Entry& entry) {
    return bits_used(entry) << ScanPosition::kPlaceBits | entry.advance;
  }

  const HuffmanTables& tables_;
  Selector selectors_[HuffmanTables::kRunEnd + 2 * kBlockSize];
  uint32_t moves_[HuffmanTables::kMaxEntries];
  uint8_t lengths_[HuffmanTables::kMaxEntries];
  uint8_t end_masks_[HuffmanTables::kMaxEntries];
};

constexpr int kSpeculativeDecoders = 5;

// One decoder's records of valid MCUs, in order. A record is the bit at which each block starts,
// and then the bit after the last.
using Records = std::vector<uint32_t>;
using AllRecords = std::array<Records, kSpeculativeDecoders>;

struct SpeculativeDecoder {
  ScanPosition position;
  size_t goal;  // the bit at which the next one started
  int first_block;
  int until_restart;
  Records* records;
  // The last position before each block of the run. It ends a block unless that one was too long.
  ScanPosition before[HuffmanTables::kRunBlocks + 2];
};

class SpeculativePass {
 public:
  SpeculativePass(const Header& header, const HuffmanTables& tables, const ScanData& scan)
      : header_(header),
        scan_(scan),
        max_values_(size_t(header.mcus.width) * header.mcus.height * (header.mcu_blocks + 1)),
        run_mcus_(HuffmanTables::kRunBlocks / header.mcu_blocks),
        skip_tables_(tables) {}

  AllRecords run() {
    AllRecords lists;
    for (int i = 0; i < kSpeculativeDecoders; ++i) {
      lists[i].reserve(max_values_ / (kSpeculativeDecoders - 2));
      decoders_[i].records = &lists[i];
      decoders_[i].goal = start_of(i + 1);
      decoders_[i].until_restart = 0;
      start_run(decoders_[i], start_of(i));
    }
    drain<kSpeculativeDecoders>();
    return lists;
  }

 private:
  // The padding before a restart is passed by counting MCUs, so such a scan is entered at one.
  size_t start_of(int decoder) const {
    const size_t byte = scan_.size * decoder / kSpeculativeDecoders;
    if (decoder == 0 || !header_.restart_interval) return 8 * byte;
    const auto restart = std::lower_bound(scan_.restarts.begin(), scan_.restarts.end(), byte);
    return 8 * (restart == scan_.restarts.end() ? scan_.size : *restart);
  }

  template <int kCount>
  void drain() {
    int stopped;
    do {
      stopped = step_until_stopped(std::make_integer_sequence<int, kCount>());
    } while (start_next_run(decoders_[stopped]));
    decoders_[stopped] = decoders_[kCount - 1];
    if constexpr (kCount > 1) drain<kCount - 1>();
  }

  // Steps all decoders until one ends its run or meets bits that are no code, and returns which.
  template <int... kIndex>
  __attribute__((noinline)) int step_until_stopped(std::integer_sequence<int, kIndex...>) {
    static_assert(kLookupsPerRead == 3);
    const uint8_t* stream = scan_.bytes.data();
    ScanPosition positions[] = {decoders_[kIndex].position...};
    int stopped = 0;
    for (bool going = true; going;) {
      uint64_t bits[] = {read_bits(stream, positions[kIndex].bit())...};
      // A decoder that is stuck stays where it is, so it is enough to check after the last step.
      (step(decoders_[kIndex], positions[kIndex], bits[kIndex]), ...);
      (step(decoders_[kIndex], positions[kIndex], bits[kIndex]), ...);
      going =
          ((stopped = kIndex, step_or_search(decoders_[kIndex], positions[kIndex], bits[kIndex])) &&
           ...);
    }
    ((decoders_[kIndex].position = positions[kIndex]), ...);
    return stopped;
  }

  STOKER_INLINE bool step(SpeculativeDecoder& decoder, ScanPosition& position,
                          uint64_t& bits) const {
    decoder.before[position.raised_place() / kBlockSize] = position;
    return skip_tables_.step(position, bits);
  }

  STOKER_INLINE bool step_or_search(SpeculativeDecoder& decoder, ScanPosition& position,
                                    uint64_t& bits) const {
    if (step(decoder, position, bits)) [[likely]] {
      return true;
    }
    return !position.ends_run() &&
           skip_tables_.step_long_code(position, read_bits(scan_.bytes.data(), position.bit()));
  }

  // Returns false once the decoder is done. A scan of junk could hold far more MCUs than the
  // picture does.
  bool start_next_run(SpeculativeDecoder& decoder) const {
    if (decoder.position.ends_run()) record_run(decoder);
    start_run(decoder, decoder.position.bit() + !decoder.position.ends_run());
    return decoder.position.bit() < decoder.goal && decoder.records->size() < max_values_;
  }

  void start_run(SpeculativeDecoder& decoder, size_t bit) const {
    if (decoder.until_restart == 0) {
      bit = round_up<size_t>(bit, 8);
      decoder.until_restart = header_.restart_interval ? header_.restart_interval : INT32_MAX;
    }
    const int mcus = std::min(run_mcus_, decoder.until_restart);
    decoder.until_restart -= mcus;
    decoder.first_block = HuffmanTables::kRunBlocks - mcus * header_.mcu_blocks;
    decoder.position = ScanPosition::at(bit, decoder.first_block * kBlockSize - 1);
  }

  void record_run(SpeculativeDecoder& decoder) const {
    const int blocks = header_.mcu_blocks;
    uint32_t found[2 * HuffmanTables::kRunBlocks];
    uint32_t* record = found;
    for (int first = decoder.first_block; first < HuffmanTables::kRunBlocks; first += blocks) {
      bool valid = true;
      for (int i = 0; i <= blocks; ++i) {
        record[i] = static_cast<uint32_t>(decoder.before[first + i].bit());
        valid &= decoder.before[first + i].ends_block();
      }
      if (valid) record += blocks + 1;
    }
    decoder.records->insert(decoder.records->end(), found, record);
  }

  const Header& header_;
  const ScanData& scan_;
  size_t max_values_;
  int run_mcus_;
  SpeculativeDecoder decoders_[kSpeculativeDecoders];
  SkipTables skip_tables_;
};

#if defined(STOKER_FUZZ)
constexpr size_t kShortestToSpeculate = 40;  // A fuzzer's files are small.
#else
constexpr size_t kShortestToSpeculate =
    6000;  // bytes; below it, speculating costs more than it saves
#endif

bool is_worth_speculating(const Header& header, const ScanData& scan) {
  // Only a difference between the codes brings a decoder to the right block of an MCU.
  const bool falls_into_step =
      header.component_count == 1 || header.restart_interval ||
      !std::ranges::equal(header.components[0].ac.symbols, header.components[1].ac.symbols);
  return scan.size >= kShortestToSpeculate && falls_into_step;
}

// The records of all the speculative decoders. They must be looked up in rising order of bits.
class McuRecords {
 public:
  McuRecords(const Header& header, const HuffmanTables& tables, const ScanData& scan)
      : record_size_(header.mcu_blocks + 1) {
    if (is_worth_speculating(header, scan)) lists_ = SpeculativePass(header, tables, scan).run();
  }

  // Returns the record of the MCU that starts at `bit`, or null.
  STOKER_INLINE const uint32_t* at(size_t bit) {
    for (;; rest_ = lists_[next_list_++]) {
      while (!rest_.empty() && rest_[0] < bit) rest_ = rest_.subspan(record_size_);
      if (!rest_.empty()) return rest_[0] == bit ? rest_.data() : nullptr;
      if (next_list_ == kSpeculativeDecoders) return nullptr;
    }
  }

 private:
  AllRecords lists_;
  int record_size_;
  int next_list_ = 0;
  std::span<const uint32_t> rest_;
};
