// Huffman decoding of several segments at once.
//
// Each lookup waits for the one before it, which leaves a CPU mostly idle. Segments do not depend
// on each other, so a few of them take turns, and a step has no branch that depends on
// the picture: the place reached selects the next table, and the end of a block is arithmetic.

constexpr int kSegmentsAtOnce = 4;

// A segment being decoded, a run of MCUs at a time.
struct SegmentState {
  size_t bit;
  ptrdiff_t place;   // of the last coefficient, in a run that ends at kRunEnd
  int16_t* run_end;  // where place kRunEnd is stored
  int run_mcus;
  int mcus_left;  // after this run
  int until_restart;
  std::array<int, kMaxComponents> dc;  // before this run
};

// What a segment keeps in registers. Below the bits is a marker, which shifts along with them and
// so counts how many have been used.
struct Position {
  uint64_t bits;
  ptrdiff_t place;
};

STOKER_INLINE void refill(Position& position, SegmentState& state, const uint8_t* stream) {
  state.bit += __builtin_ctzll(position.bits);
  position.bits = read_bits(stream, state.bit) | 1;
}

STOKER_INLINE void apply(const Entry& entry, Position& position, int16_t* run_end) {
  const ptrdiff_t before = position.place, last = before + entry.advance;
  const uint16_t value = last_value(entry, position.bits);
  position = {position.bits << bits_used(entry), last | end_mask(entry)};
  std::memcpy(run_end + (before + 1 - HuffmanTables::kRunEnd), &entry.leading,
              sizeof entry.leading);
  run_end[last - HuffmanTables::kRunEnd] = static_cast<int16_t>(value);
}

STOKER_INLINE bool step(const HuffmanTables& tables, Position& position,
                        const SegmentState& state) {
  const Entry entry = tables.look_up(tables.selector_at(position.place + 1), position.bits);
  if (entry.shift == 0) [[unlikely]] {
    return false;
  }
  apply(entry, position, state.run_end);
  return true;
}

STOKER_INLINE void put_back(Position position, SegmentState& state) {
  state.bit += __builtin_ctzll(position.bits);
  state.place = position.place;
}

// Steps all segments until one meets a long code or the end of its run, and returns which.
// Folds, unlike loops, are sure to be unrolled, which is what keeps the positions in registers.
template <int... kIndex>
__attribute__((noinline)) int step_until_stopped(const HuffmanTables& tables, const uint8_t* stream,
                                                 SegmentState* states,
                                                 std::integer_sequence<int, kIndex...>) {
  static_assert(kLookupsPerRead == 3);
  Position positions[] = {{1, states[kIndex].place}...};
  int stopped = 0;
  do {
    (refill(positions[kIndex], states[kIndex], stream), ...);
  } while (((stopped = kIndex, step(tables, positions[kIndex], states[kIndex])) && ...) &&
           ((stopped = kIndex, step(tables, positions[kIndex], states[kIndex])) && ...) &&
           ((stopped = kIndex, step(tables, positions[kIndex], states[kIndex])) && ...));
  (put_back(positions[kIndex], states[kIndex]), ...);
  return stopped;
}

class Lockstep {
 public:
  Lockstep(const Header& header, const HuffmanTables& tables, const uint8_t* stream,
           std::span<const Segment> segments)
      : header_(header),
        tables_(tables),
        stream_(stream),
        run_mcus_(HuffmanTables::kRunBlocks / header.mcu_blocks),
        waiting_(segments) {}

  void run() {
    while (active_ < kSegmentsAtOnce && start_segment(states_[active_])) ++active_;
    drain<kSegmentsAtOnce>();
  }

 private:
  template <int kCount>
  void drain() {
    while (active_ == kCount) {
      SegmentState& state = states_[step_until_stopped(tables_, stream_, states_,
                                                       std::make_integer_sequence<int, kCount>())];
      if (state.place + 1 < HuffmanTables::kRunEnd) {
        step_long_code(state);
        continue;
      }
      add_up_dc(state);
      if (state.mcus_left > 0) {
        start_run(state);
      } else if (!start_segment(state)) {
        state = states_[--active_];
      }
    }
    if constexpr (kCount > 1) drain<kCount - 1>();
  }

  STOKER_INLINE void step_long_code(SegmentState& state) const {
    const bool dc = (state.place + 1) % kBlockSize == 0;
    Position position{read_bits(stream_, state.bit), state.place};
    const Code& code = tables_.code(tables_.component_at(state.place + 1), dc);
    const Entry entry = decode_long_symbol(code, dc, position.bits);
    apply(entry, position, state.run_end);
    state.bit += bits_used(entry);
    state.place = position.place;
  }

  bool start_segment(SegmentState& state) {
    if (waiting_.empty()) return false;
    const Segment& segment = waiting_.front();
    waiting_ = waiting_.subspan(1);
    state.bit = segment.bit;
    state.run_end = segment.blocks;
    state.mcus_left = segment.mcus;
    state.until_restart = segment.until_restart;
    state.dc = {int(segment.start.y), int(segment.start.cb), int(segment.start.cr)};
    start_run(state);
    return true;
  }

  void start_run(SegmentState& state) const {
    if (state.until_restart == 0) {
      state.bit = round_up<size_t>(state.bit, 8);
      state.until_restart = header_.restart_interval;
      state.dc = {};
    }
    const int mcus = state.run_mcus = std::min({run_mcus_, state.mcus_left, state.until_restart});
    const int places = mcus * header_.mcu_blocks * kBlockSize;
    // Clearing this late also brings the memory into the nearest cache.
    std::fill_n(state.run_end, places, 0);
    state.run_end += places;
    state.place = HuffmanTables::kRunEnd - places - 1;
    state.mcus_left -= mcus;
    state.until_restart -= mcus;
  }

  // Turns the DC differences of a finished run into values.
  void add_up_dc(SegmentState& state) const {
    const int luma_blocks = header_.components[0].block_count();
    const int chroma_blocks = (header_.mcu_blocks - luma_blocks) / 2;
    if (luma_blocks == 1 && chroma_blocks == 1) return add_up_dc(state, 1, 1);
    if (luma_blocks == 4 && chroma_blocks == 1) return add_up_dc(state, 4, 1);
    add_up_dc(state, luma_blocks, chroma_blocks);
  }

  static STOKER_INLINE void add_up_dc(SegmentState& state, int luma_blocks, int chroma_blocks) {
    auto [y, cb, cr] = state.dc;
    int16_t* block =
        state.run_end - state.run_mcus * (luma_blocks + 2 * chroma_blocks) * kBlockSize;
    while (block != state.run_end) {
      for (int i = 0; i < luma_blocks; ++i, block += kBlockSize) y = *block += y;
      for (int i = 0; i < chroma_blocks; ++i, block += kBlockSize) cb = *block += cb;
      for (int i = 0; i < chroma_blocks; ++i, block += kBlockSize) cr = *block += cr;
    }
    state.dc = {y, cb, cr};
  }

  const Header& header_;
  const HuffmanTables& tables_;
  const uint8_t* stream_;
  int run_mcus_;
  std::span<const Segment> waiting_;
  SegmentState states_[kSegmentsAtOnce];
  int active_ = 0;
};

// Fills in the blocks of every segment. Whatever the bits are, it writes only those blocks and the
// spare one after each, and reads at most kMaxBlockBytes for a block.
void decode_segments(const Header& header, const HuffmanTables& tables, const uint8_t* bits,
                     std::span<const Segment> segments) {
  Lockstep(header, tables, bits, segments).run();
}
