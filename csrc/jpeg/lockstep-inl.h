// Huffman decoding of several segments at once.
//
// Each lookup waits for the one before it, which leaves a CPU mostly idle. Segments do not depend
// on each other, so a few of them ("tracks") take turns, and a step has no branch that depends on
// the picture: the place reached selects the next table, and the end of a block is arithmetic.

constexpr int kTracks = 4;

// A segment being decoded, a run of MCUs at a time.
struct Track {
  size_t bit;
  ptrdiff_t place;   // of the last coefficient, in a run that ends at kRunEnd
  int16_t* run_end;  // where place kRunEnd is stored
  int run_mcus;
  int mcus_left;  // after this run
  int until_restart;
  std::array<int, kMaxComponents> dc;  // before this run
};

// What a track keeps in registers. Below the bits is a marker, which shifts along with them and so
// counts how many have been used.
struct Position {
  uint64_t bits;
  ptrdiff_t place;
};

STOKER_INLINE void refill(Position& position, Track& track, const uint8_t* stream) {
  track.bit += __builtin_ctzll(position.bits);
  position.bits = read_bits(stream, track.bit) | 1;
}

STOKER_INLINE void apply(const Entry& entry, Position& position, int16_t* run_end) {
  const ptrdiff_t before = position.place, last = before + entry.advance;
  const uint16_t value = last_value(entry, position.bits);
  position = {position.bits << bits_used(entry), last | end_mask(entry)};
  std::memcpy(run_end + (before + 1 - HuffmanTables::kRunEnd), &entry.leading,
              sizeof entry.leading);
  run_end[last - HuffmanTables::kRunEnd] = static_cast<int16_t>(value);
}

STOKER_INLINE bool step(const HuffmanTables& tables, Position& position, const Track& track) {
  const Entry entry = tables.look_up(tables.selector_at(position.place + 1), position.bits);
  if (entry.shift == 0) [[unlikely]] {
    return false;
  }
  apply(entry, position, track.run_end);
  return true;
}

STOKER_INLINE void put_back(Position position, Track& track) {
  track.bit += __builtin_ctzll(position.bits);
  track.place = position.place;
}

// Steps all tracks until one meets a long code or the end of its run, and returns which.
// Folds, unlike loops, are sure to be unrolled, which is what keeps the positions in registers.
template <int... kTrack>
__attribute__((noinline)) int step_until_stopped(const HuffmanTables& tables, const uint8_t* stream,
                                                 Track* tracks,
                                                 std::integer_sequence<int, kTrack...>) {
  static_assert(kLookupsPerRead == 3);
  Position positions[] = {{1, tracks[kTrack].place}...};
  int stopped = 0;
  do {
    (refill(positions[kTrack], tracks[kTrack], stream), ...);
  } while (((stopped = kTrack, step(tables, positions[kTrack], tracks[kTrack])) && ...) &&
           ((stopped = kTrack, step(tables, positions[kTrack], tracks[kTrack])) && ...) &&
           ((stopped = kTrack, step(tables, positions[kTrack], tracks[kTrack])) && ...));
  (put_back(positions[kTrack], tracks[kTrack]), ...);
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
    while (active_ < kTracks && start_segment(tracks_[active_])) ++active_;
    drain<kTracks>();
  }

 private:
  template <int kCount>
  void drain() {
    while (active_ == kCount) {
      Track& track = tracks_[step_until_stopped(tables_, stream_, tracks_,
                                                std::make_integer_sequence<int, kCount>())];
      if (track.place + 1 < HuffmanTables::kRunEnd) {
        step_long_code(track);
        continue;
      }
      add_up_dc(track);
      if (track.mcus_left > 0) {
        start_run(track);
      } else if (!start_segment(track)) {
        track = tracks_[--active_];
      }
    }
    if constexpr (kCount > 1) drain<kCount - 1>();
  }

  STOKER_INLINE void step_long_code(Track& track) const {
    const bool dc = (track.place + 1) % kBlockSize == 0;
    Position position{read_bits(stream_, track.bit), track.place};
    const Code& code = tables_.code(tables_.component_at(track.place + 1), dc);
    const Entry entry = decode_long_symbol(code, dc, position.bits);
    apply(entry, position, track.run_end);
    track.bit += bits_used(entry);
    track.place = position.place;
  }

  bool start_segment(Track& track) {
    if (waiting_.empty()) return false;
    const Segment& segment = waiting_.front();
    waiting_ = waiting_.subspan(1);
    track.bit = segment.bit;
    track.run_end = segment.blocks;
    track.mcus_left = segment.mcus;
    track.until_restart = segment.until_restart;
    track.dc = {int(segment.start.y), int(segment.start.cb), int(segment.start.cr)};
    start_run(track);
    return true;
  }

  void start_run(Track& track) const {
    if (track.until_restart == 0) {
      track.bit = round_up<size_t>(track.bit, 8);
      track.until_restart = header_.restart_interval;
      track.dc = {};
    }
    const int mcus = track.run_mcus = std::min({run_mcus_, track.mcus_left, track.until_restart});
    const int places = mcus * header_.mcu_blocks * kBlockSize;
    // Clearing this late also brings the memory into the nearest cache.
    std::fill_n(track.run_end, places, 0);
    track.run_end += places;
    track.place = HuffmanTables::kRunEnd - places - 1;
    track.mcus_left -= mcus;
    track.until_restart -= mcus;
  }

  // Turns the DC differences of a finished run into values.
  void add_up_dc(Track& track) const {
    const int luma_blocks = header_.components[0].block_count();
    const int chroma_blocks = (header_.mcu_blocks - luma_blocks) / 2;
    if (luma_blocks == 1 && chroma_blocks == 1) return add_up_dc(track, 1, 1);
    if (luma_blocks == 4 && chroma_blocks == 1) return add_up_dc(track, 4, 1);
    add_up_dc(track, luma_blocks, chroma_blocks);
  }

  static STOKER_INLINE void add_up_dc(Track& track, int luma_blocks, int chroma_blocks) {
    auto [y, cb, cr] = track.dc;
    int16_t* block =
        track.run_end - track.run_mcus * (luma_blocks + 2 * chroma_blocks) * kBlockSize;
    while (block != track.run_end) {
      for (int i = 0; i < luma_blocks; ++i, block += kBlockSize) y = *block += y;
      for (int i = 0; i < chroma_blocks; ++i, block += kBlockSize) cb = *block += cb;
      for (int i = 0; i < chroma_blocks; ++i, block += kBlockSize) cr = *block += cr;
    }
    track.dc = {y, cb, cr};
  }

  const Header& header_;
  const HuffmanTables& tables_;
  const uint8_t* stream_;
  int run_mcus_;
  std::span<const Segment> waiting_;
  Track tracks_[kTracks];
  int active_ = 0;
};

// Fills in the blocks of every segment. Whatever the bits are, it writes only those blocks and the
// spare one after each, and reads at most kMaxBlockBytes for a block.
void decode_segments(const Header& header, const HuffmanTables& tables, const uint8_t* bits,
                     std::span<const Segment> segments) {
  Lockstep(header, tables, bits, segments).run();
}
