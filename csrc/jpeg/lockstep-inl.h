// Huffman decoding of many streams at once, each in a member of a vector.
//
// Each lookup waits for the one before it, which leaves a CPU mostly idle. Streams do not depend on
// each other, so they take their steps together, and a step has no branch that depends on the
// picture: the place reached selects the next table, and the end of a block is arithmetic.

// Leaving the vector loop costs as much as many rounds of one stream, so streams that have stopped
// wait for others until they have missed this many rounds in all.
constexpr int kIdleRounds = 6;

// With no more streams than this, it is quicker to decode one after the other.
constexpr int kFewStreams = 2;

STOKER_INLINE void store_places(int16_t* to, uint32_t places) {
  std::memcpy(to, &places, sizeof places);
}

// These take the fields of one entry, or a group of them.
STOKER_INLINE auto unused_bits(auto fields) { return fields & 63; }
STOKER_INLINE auto zeros_passed(auto fields) { return fields >> Entry::kRun & 15; }
STOKER_INLINE auto places_of(auto fields, auto addend, auto used) {
  return (used << (fields >> (Entry::kIsPair - 4) & 16)) + addend;
}
STOKER_INLINE auto place_after(auto fields, auto place) {
  return (place | (fields >> Entry::kEndMask & 63)) + (fields >> Entry::kAdvance & 63);
}

// Decodes one of the streams by itself.
class SingleStream {
 public:
  STOKER_INLINE SingleStream(Streams& streams, int number)
      : streams_(streams),
        number_(number),
        memory_(streams.memory.data()),
        end_(streams.end[number]),
        place_(streams.place[number]),
        bits_(streams.bits, streams.bit[number]) {
    const int blocks = streams.header.mcu_blocks;
    in_mcu_ = blocks - 1 - ((end_ - 1 - place_) / kBlockSize) % blocks;
  }

  STOKER_INLINE ~SingleStream() {
    streams_.bit[number_] = bit();
    streams_.place[number_] = place_;
  }

  // Decodes one symbol without the tables. Returns false if the bits are no code.
  STOKER_INLINE bool search() {
    const bool dc = place_ % kBlockSize == 0;
    const Code& code = streams_.tables.code(streams_.header.block_component[in_mcu_], dc);
    bits_.top_up();
    if (!starts_with_code(code, bits_.peek())) {
      if (dc) store_note(0);
      return false;
    }
    const auto [word, length, symbol] = search_code(code, bits_.peek());
    apply(Entry::of(word, length, symbol, dc, !(bits_.peek() << length >> 63)), dc);
    bits_.top_up();
    return true;
  }

  // Goes on to the end of the run, or to bits that are no code.
  STOKER_INLINE void finish() {
    while (place_ < end_) {
      const int component = streams_.header.block_component[in_mcu_];
      const Entry* const entries = streams_.tables.entries() +
                                   (streams_.tables.slot_of(component) << HuffmanTables::kSlotBits);
      const uint32_t end = (place_ | (kBlockSize - 1)) + 1;
      if (place_ % kBlockSize == 0 && !step<HuffmanTables::kStart>(entries)) return;
      while (place_ < end - kBlockSize + HuffmanTables::kFirstEndPlace) {
        if (!step<HuffmanTables::kBody>(entries)) return;
      }
      while (place_ < end) {
        if (!step<HuffmanTables::kEnd>(entries)) return;
      }
      if (++in_mcu_ == streams_.header.mcu_blocks) in_mcu_ = 0;
    }
  }

 private:
  template <HuffmanTables::Part kPart>
  STOKER_INLINE bool step(const Entry* entries) {
    // The key is taken from the bits left over, so the top-up is off the critical path.
    const size_t key = bits_.peek() >> (64 - HuffmanTables::kKeyBits[kPart]);
    const Entry entry = entries[HuffmanTables::kOffsets[kPart] + key];
    if (unused_bits(entry.fields) == 32) [[unlikely]] {
      return search();
    }
    bits_.top_up();
    apply(entry, kPart == HuffmanTables::kStart);
    return true;
  }

  STOKER_INLINE void apply(Entry entry, bool dc) {
    const uint32_t unused = unused_bits(entry.fields);
    const uint32_t places =
        places_of(entry.fields, entry.addend, uint32_t(bits_.peek() >> (32 + unused)));
    dc ? store_note(places) : store_places(memory_ + place_ + zeros_passed(entry.fields), places);
    bits_.drop(32 - unused);
    place_ = place_after(entry.fields, place_);
  }

  STOKER_INLINE void store_note(uint32_t dc) const {
    store_places(memory_ + (place_ >> BlockMemory::kNoteShift), dc | bit() << 16);
  }

  STOKER_INLINE uint32_t bit() const { return static_cast<uint32_t>(bits_.position()); }

  Streams& streams_;
  int number_;
  int16_t* memory_;
  uint32_t end_;
  uint32_t place_;
  int in_mcu_;
  BitReader bits_;
};

// Makes the compiler keep this in memory. Loading a member is cheaper than extracting it.
template <class T>
STOKER_INLINE void keep_in_memory(T& value) {
  asm("" : "+m"(value));
}

// Decodes the streams a group at a time. The groups take turns, and what one turn works out in
// vectors, the next reads member by member, by when it has arrived in memory.
template <bool kNotesBits>
class Lockstep {
 public:
  STOKER_INLINE explicit Lockstep(Streams& streams)
      : streams_(streams), groups_(divide_up(streams.count, kGroupSize)) {
    // A phase spreads the places of an MCU evenly over all signed numbers.
    const Header& header = streams.header;
    const uint32_t step = UINT32_MAX / (header.mcu_blocks * kBlockSize);
    phase_step_ = Group{} + step;
    for (int c = 1; c < kMaxComponents; ++c) {
      const bool has_slot =
          c < header.component_count && streams.tables.slot_of(c) != streams.tables.slot_of(c - 1);
      const uint32_t start = INT32_MIN + header.first_block_of(c) * kBlockSize * step - 1;
      slot_starts_[c - 1] = SignedGroup{} + (has_slot ? int32_t(start) : INT32_MAX);
    }
  }

  // Steps all streams until some meet the end of their run or a code that the tables lack, and
  // returns a bit for each of those. Such a stream stays where it is, so one check serves several
  // steps.
  __attribute__((noinline)) uint32_t step_until_stopped() {
    static_assert(kLookupsPerRead == 3);
    const uint8_t* const bits = streams_.bits;
    const Entry* const entries = streams_.tables.entries();
    int16_t* const memory = streams_.memory.data();
    const uint32_t active = UINT32_MAX >> (32 - streams_.count);
    const std::span<State> states(states_, groups_);
    for (int g = 0; g < groups_; ++g) take_up(states[g], g * kGroupSize);
    uint32_t stopped;
    int idle = 0;
    do {
      STOKER_KEEP_LOOP
      for (State& state : states) {
        refill(state, bits);
        scatter(state, memory);
      }
      STOKER_KEEP_LOOP
      for (State& state : states) step<0>(state, entries, memory);
      STOKER_KEEP_LOOP
      for (State& state : states) step<1>(state, entries, memory);
      int first = stopped = 0;
      STOKER_KEEP_LOOP
      for (State& state : states) {
        step<2>(state, entries, memory);
        const SignedGroup has_stopped = (state.fields == Entry::kMissing) | ~is_running(state);
        stopped |= sign_bits(has_stopped) << std::exchange(first, first + kGroupSize);
      }
    } while ((idle += std::popcount(stopped &= active)) < kIdleRounds);
    for (int g = 0; g < groups_; ++g) {
      scatter(states[g], memory);
      std::memcpy(streams_.bit + g * kGroupSize, &states[g].bit, sizeof(Group));
      std::memcpy(streams_.place + g * kGroupSize, &states[g].place, sizeof(Group));
    }
    return stopped;
  }

 private:
  using Members = uint32_t[kGroupSize];

  struct State {
    Group bit, place, end;
    Group phase_origin;
    Group front, back;  // the next 64 bits
    Group fields;       // of the last entry
    Members at;         // what to load next: bytes of the streams, or entries
    Members targets;    // the offsets at which `values` are yet to be stored
    Members values;
  };

  static STOKER_INLINE void set(Members& members, Group group) {
    std::memcpy(members, &group, sizeof group);
  }

  static STOKER_INLINE SignedGroup is_running(const State& state) {
    return SignedGroup(state.end) > SignedGroup(state.place);
  }

  STOKER_INLINE void take_up(State& state, int first) const {
    std::memcpy(&state.bit, streams_.bit + first, sizeof(Group));
    std::memcpy(&state.place, streams_.place + first, sizeof(Group));
    std::memcpy(&state.end, streams_.end + first, sizeof(Group));
    state.phase_origin = uint32_t{1u << 31} - state.end * phase_step_;
    state.fields = Group{};
    set(state.at, state.bit / 8);
    set(state.targets, Group{});
    set(state.values, Group{});
  }

  static STOKER_INLINE void scatter(State& state, int16_t* memory) {
    keep_in_memory(state.targets);
    keep_in_memory(state.values);
    STOKER_UNROLL
    for (int i = 0; i < kGroupSize; ++i) store_places(memory + state.targets[i], state.values[i]);
  }

  STOKER_INLINE void refill(State& state, const uint8_t* bits) const {
    keep_in_memory(state.at);
    const GroupPair raw = gather(bits, state.at);
    const Group back = swap_bytes(raw.second), passed = state.bit % 8;
    state.front = swap_bytes(raw.first) << passed | shift_out(back, 32 - passed);
    state.back = back << passed;
    choose_entries(state, state.fields);
  }

  template <int kNumber>
  STOKER_INLINE void step(State& state, const Entry* entries, int16_t* memory) const {
    keep_in_memory(state.at);
    const GroupPair entry = gather(entries, state.at);
    const Group fields = entry.first, addend = entry.second;
    if (kNumber > 0) scatter(state, memory);
    const Group unused = unused_bits(fields), length = 32 - unused, shift = fields >> Entry::kShift;
    Group values = places_of(fields, addend, shift_out(state.front, unused));
    if (kNotesBits) values |= state.bit << 16 & ~Group(shift == 0);
    set(state.values, values);
    set(state.targets, shift_out(state.place + zeros_passed(fields), shift));
    state.place = place_after(fields, state.place);
    state.bit += length;
    if (kNumber + 1 == kLookupsPerRead) {
      state.fields = fields;
      set(state.at, state.bit / 8);
    } else {
      state.front = state.front << length | shift_out(state.back, unused);
      if (kNumber == 0) state.back <<= length;
      choose_entries(state, fields);
    }
  }

  STOKER_INLINE void choose_entries(State& state, Group last_fields) const {
    using enum HuffmanTables::Part;
    constexpr auto kOffsets = HuffmanTables::kOffsets;
    const auto in_block = SignedGroup(state.place % kBlockSize);
    const SignedGroup usual =
        kOffsets[kBody] + ((in_block == 0) & (kOffsets[kStart] - kOffsets[kBody])) +
        ((in_block >= HuffmanTables::kFirstEndPlace) & (kOffsets[kEnd] - kOffsets[kBody]));
    const Group part =
        choose(SignedGroup(last_fields), Group(SignedGroup{} + kOffsets[kLong]), Group(usual));
    const auto phase = SignedGroup(state.place * phase_step_ + state.phase_origin);
    const auto less_slot = Group((phase > slot_starts_[0]) + (phase > slot_starts_[1]));
    const Group at = (state.front >> part % 32) + part - (less_slot << HuffmanTables::kSlotBits);
    set(state.at, at & Group(is_running(state)));
  }

  State states_[Streams::kMost / kGroupSize];
  Group phase_step_;
  SignedGroup slot_starts_[kMaxComponents - 1];
  Streams& streams_;
  int groups_;
};

template <bool kNotesBits>
STOKER_INLINE uint32_t step_in_lockstep(Streams& streams) {
  Lockstep<kNotesBits> lockstep(streams);
  uint32_t ended = 0;
  while (ended == 0) {
    for (uint32_t stopped = lockstep.step_until_stopped(); stopped != 0; stopped &= stopped - 1) {
      const int i = std::countr_zero(stopped);
      if (streams.place[i] >= streams.end[i] || !SingleStream(streams, i).search())
        ended |= 1u << i;
    }
  }
  return ended;
}

// Decodes until some streams have ended their runs or met bits that are no code, and returns a bit
// for each of those.
uint32_t step_streams(Streams& streams) {
  if (streams.count > kFewStreams)
    return streams.notes_bits ? step_in_lockstep<true>(streams) : step_in_lockstep<false>(streams);
  for (int i = 0; i < streams.count; ++i) SingleStream(streams, i).finish();
  return (1u << streams.count) - 1;
}
