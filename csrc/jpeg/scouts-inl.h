// Finding MCUs ahead of the walk, in several parts of a scan at once.
//
// One stream is bound by the latency of its lookups, and without an index there is only one. But a
// decoder that starts at a wrong bit soon falls into step with the right one. So scouts start
// anywhere, take turns as the tracks of the lockstep decoder do, and note what seem to be MCUs.
//
// A note says only what follows if an MCU starts at its bit. That is true even where the scout was
// lost, and the walk uses just the notes that it arrives at. So nothing rests on a guess.

constexpr int kScouts = 5;

// One scout's notes of sound MCUs, in order: the bit at which each block starts, then the end.
using Trail = std::vector<uint32_t>;
using Trails = std::array<Trail, kScouts>;

struct Scout {
  Spot spot;
  size_t goal;  // the bit at which the next one started
  int first_block;
  int until_restart;
  Trail* trail;
  // The last spot before each block of the run. It ends a block unless that one was too long.
  Spot before[HuffmanTables::kRunBlocks + 2];
};

class Scouts {
 public:
  Scouts(const Header& header, const HuffmanTables& tables, const ScanData& scan)
      : header_(header),
        scan_(scan),
        whole_trail_(size_t(header.mcus.width) * header.mcus.height * (header.mcu_blocks + 1)),
        run_mcus_(HuffmanTables::kRunBlocks / header.mcu_blocks),
        strides_(tables) {}

  Trails run() {
    Trails trails;
    for (int i = 0; i < kScouts; ++i) {
      trails[i].reserve(whole_trail_ / (kScouts - 2));
      scouts_[i].trail = &trails[i];
      scouts_[i].goal = start_of(i + 1);
      scouts_[i].until_restart = 0;
      start_run(scouts_[i], start_of(i));
    }
    drain<kScouts>();
    return trails;
  }

 private:
  // The padding before a restart is passed by counting MCUs, so such a scan is entered at one.
  size_t start_of(int scout) const {
    const size_t byte = scan_.size * scout / kScouts;
    if (scout == 0 || !header_.restart_interval) return 8 * byte;
    const auto restart = std::lower_bound(scan_.restarts.begin(), scan_.restarts.end(), byte);
    return 8 * (restart == scan_.restarts.end() ? scan_.size : *restart);
  }

  template <int kCount>
  void drain() {
    int stopped;
    do {
      stopped = step_until_stopped(std::make_integer_sequence<int, kCount>());
    } while (carry_on(scouts_[stopped]));
    scouts_[stopped] = scouts_[kCount - 1];
    if constexpr (kCount > 1) drain<kCount - 1>();
  }

  // Steps all scouts until one ends its run or meets bits that are no code, and returns which.
  template <int... kScout>
  __attribute__((noinline)) int step_until_stopped(std::integer_sequence<int, kScout...>) {
    static_assert(kLookupsPerRead == 3);
    const uint8_t* stream = scan_.bytes.data();
    Spot spots[] = {scouts_[kScout].spot...};
    int stopped = 0;
    for (bool going = true; going;) {
      uint64_t bits[] = {read_bits(stream, spots[kScout].bit())...};
      // One that is held up marks time, so it is enough to ask after the last step.
      (step(scouts_[kScout], spots[kScout], bits[kScout]), ...);
      (step(scouts_[kScout], spots[kScout], bits[kScout]), ...);
      going =
          ((stopped = kScout, step_or_search(scouts_[kScout], spots[kScout], bits[kScout])) && ...);
    }
    ((scouts_[kScout].spot = spots[kScout]), ...);
    return stopped;
  }

  STOKER_INLINE bool step(Scout& scout, Spot& spot, uint64_t& bits) const {
    scout.before[spot.raised_place() / kBlockSize] = spot;
    return strides_.step(spot, bits);
  }

  STOKER_INLINE bool step_or_search(Scout& scout, Spot& spot, uint64_t& bits) const {
    if (step(scout, spot, bits)) [[likely]] {
      return true;
    }
    return !spot.ends_run() &&
           strides_.step_long_code(spot, read_bits(scan_.bytes.data(), spot.bit()));
  }

  // False once the scout is done. A scan of junk could hold far more MCUs than the picture does.
  bool carry_on(Scout& scout) const {
    if (scout.spot.ends_run()) note_run(scout);
    start_run(scout, scout.spot.bit() + !scout.spot.ends_run());
    return scout.spot.bit() < scout.goal && scout.trail->size() < whole_trail_;
  }

  void start_run(Scout& scout, size_t bit) const {
    if (scout.until_restart == 0) {
      bit = round_up<size_t>(bit, 8);
      scout.until_restart = header_.restart_interval ? header_.restart_interval : INT32_MAX;
    }
    const int mcus = std::min(run_mcus_, scout.until_restart);
    scout.until_restart -= mcus;
    scout.first_block = HuffmanTables::kRunBlocks - mcus * header_.mcu_blocks;
    scout.spot = Spot::at(bit, scout.first_block * kBlockSize - 1);
  }

  void note_run(Scout& scout) const {
    const int blocks = header_.mcu_blocks;
    uint32_t notes[2 * HuffmanTables::kRunBlocks];
    uint32_t* note = notes;
    for (int first = scout.first_block; first < HuffmanTables::kRunBlocks; first += blocks) {
      bool sound = true;
      for (int i = 0; i <= blocks; ++i) {
        note[i] = static_cast<uint32_t>(scout.before[first + i].bit());
        sound &= scout.before[first + i].ends_block();
      }
      if (sound) note += blocks + 1;
    }
    scout.trail->insert(scout.trail->end(), notes, note);
  }

  const Header& header_;
  const ScanData& scan_;
  size_t whole_trail_;
  int run_mcus_;
  Scout scouts_[kScouts];
  Strides strides_;
};

#if defined(STOKER_FUZZ)
constexpr size_t kShortestScouted = 40;  // A fuzzer's files are small.
#else
constexpr size_t kShortestScouted = 6000;  // bytes; below it, setting out costs more than it saves
#endif

bool is_worth_scouting(const Header& header, const ScanData& scan) {
  // Only a difference between the codes brings a scout to the right block of an MCU.
  const bool falls_into_step =
      header.component_count == 1 || header.restart_interval ||
      !std::ranges::equal(header.components[0].ac.symbols, header.components[1].ac.symbols);
  return scan.size >= kShortestScouted && falls_into_step;
}

// What scouts saw of a scan, to be asked from its start to its end.
class Notes {
 public:
  Notes(const Header& header, const HuffmanTables& tables, const ScanData& scan)
      : note_size_(header.mcu_blocks + 1) {
    if (is_worth_scouting(header, scan)) trails_ = Scouts(header, tables, scan).run();
  }

  // The note of the MCU that starts at `bit`, or null.
  STOKER_INLINE const uint32_t* at(size_t bit) {
    for (;; rest_ = trails_[next_trail_++]) {
      while (!rest_.empty() && rest_[0] < bit) rest_ = rest_.subspan(note_size_);
      if (!rest_.empty()) return rest_[0] == bit ? rest_.data() : nullptr;
      if (next_trail_ == kScouts) return nullptr;
    }
  }

 private:
  Trails trails_;
  int note_size_;
  int next_trail_ = 0;
  std::span<const uint32_t> rest_;
};
