#include "jpeg/walk.h"

#include <algorithm>
#include <cstring>

#include "jpeg/symbols.h"

namespace stoker::jpeg {
namespace {

#if defined(STOKER_FUZZ)
// A fuzzer's files are small.
constexpr uint32_t kShortestTask = 8 * 12;
constexpr int kStretchBlocks = 96;
#else
// In bits. A stream is out of step for a few thousand.
constexpr uint32_t kShortestTask = 6000;
constexpr int kStretchBlocks = 8192;
#endif

// The memory has a fixed size, of which most pictures touch only the start.
constexpr int kMostBlocks = 3 * kStretchBlocks + 4 * Speculation::kRunBlocks;

// A stream is to get this far past its goal, in bits, before it looks for the next one's records.
constexpr uint32_t kOverlap = 700;

// A stretch is mostly blank if its blocks have fewer bits than this.
constexpr uint64_t kBlankBlockBits = 12;

// Notes have 16 bits of a position, so they are ambiguous in a record of more bits than this.
constexpr uint32_t kNoteRange = 1 << 16;

}  // namespace

bool Speculation::decode(uint32_t begin, uint32_t end, int mcu, bool guesses) {
  tasks_.clear();
  records_.clear();
  next_records_.clear();
  memory_.reserve(kMostBlocks);
  blocks_used_ = 0;
  is_full_ = false;

  const uint32_t streams = guesses ? Streams::kMost : 1;
  const uint32_t share = std::max(divide_up(end - begin, streams), kShortestTask);
  int mcus =
      std::min(header_.mcus_before_restart(mcu), header_.mcus.width * header_.mcus.height - mcu);
  auto restart = std::ranges::upper_bound(scan_.restarts, begin / 8);
  for (; restart != scan_.restarts.end() && 8 * *restart < end; ++restart) {
    if (tasks_.size() > kMostBlocks) return false;
    add_tasks(std::exchange(begin, 8 * *restart), 8 * *restart, share, mcus);
    mcus = header_.mcus_before_restart(0);
  }
  add_tasks(begin, end, share, mcus);
  unstarted_ = static_cast<int>(tasks_.size());
  decode_streams(kernels_, {header_, tables_, scan_.bytes.data(), memory_, true}, *this);
  return !is_full_;
}

// Shares out bits that have no restart among them. They hold at most `mcus` MCUs.
void Speculation::add_tasks(uint32_t begin, uint32_t end, uint32_t share, int mcus) {
  const uint64_t bits = end - begin, count = std::max<uint64_t>(1, (bits + share / 2) / share);
  for (uint64_t i = 0; i < count; ++i) {
    tasks_.push_back({.begin = static_cast<uint32_t>(begin + bits * i / count),
                      .goal = static_cast<uint32_t>(begin + bits * (i + 1) / count),
                      .limit = end,
                      .mcus_left = i == 0 ? mcus : INT32_MAX});
  }
}

// The last tasks start first, so that each has records by the time that the one before needs them.
bool Speculation::start(Stream& stream) {
  if (unstarted_ == 0) return false;
  stream.task = --unstarted_;
  const size_t average = 8 * scan_.size / (header_.mcus.width * header_.mcus.height);
  return start_run(stream, tasks_[stream.task].begin, static_cast<uint32_t>(average));
}

bool Speculation::start_run(Stream& stream, uint32_t bit, uint32_t bits_per_mcu) {
  Task& task = tasks_[stream.task];
  const uint32_t aim = std::min(std::max(task.goal, bit) + kOverlap, task.limit);
  const uint32_t wanted = (aim - bit) / (bits_per_mcu + 1) + 1;
  const int mcus = std::min<uint32_t>(
      {wanted, uint32_t(task.mcus_left), uint32_t(kRunBlocks / header_.mcu_blocks)});
  const int blocks = mcus * header_.mcu_blocks;
  if (blocks_used_ + blocks > kMostBlocks) {
    is_full_ = true;
    unstarted_ = 0;
    return false;
  }
  task.mcus_left -= mcus;
  stream.run = {bit, blocks_used_, blocks};
  std::fill_n(memory_.block(blocks_used_), blocks * kBlockSize, 0);
  std::fill_n(memory_.note(blocks_used_), blocks, BlockNote{kNoNote, 0});
  blocks_used_ += blocks + 1;
  return true;
}

bool Speculation::go_on(Stream& stream, uint32_t bit, int places_left) {
  const Run run = stream.run;
  Record record{run.bit, bit, run.first_block, run.blocks / header_.mcu_blocks, places_left == 0};
  const uint32_t bits_per_mcu = (bit - run.bit) / record.mcus;
  if (places_left > 0) {
    // The MCUs before the one that has failed may be the last of the picture, or before a restart.
    record.mcus -= divide_up(places_left, header_.mcu_blocks * kBlockSize);
    const BlockNote next = *memory_.note(run.first_block + record.mcus * header_.mcu_blocks);
    record.ends_soundly = next.dc != kNoNote;
    if (record.ends_soundly) record.end_bit -= static_cast<uint16_t>(bit - next.bit);
    ++bit;
  }
  Task& task = tasks_[stream.task];
  if (record.mcus > 0) {
    const int number = static_cast<int>(records_.size());
    (task.first_record < 0 ? task.first_record : next_records_[task.last_record]) = number;
    task.last_record = number;
    records_.push_back(record);
    next_records_.push_back(-1);
  }
  if (bit >= task.limit || task.mcus_left == 0) return false;
  if (bit >= task.goal && places_left == 0 && find(bit).mcus > 0) return false;
  return start_run(stream, bit, bits_per_mcu);
}

// A stream that has not fallen into step with the next has gone on, so several may have been here.
Speculation::Record Speculation::find(uint32_t bit) const {
  for (auto task = std::ranges::upper_bound(tasks_, bit, {}, &Task::begin);
       task != tasks_.begin();) {
    if ((--task)->limit <= bit) break;
    if (const Record found = find_in(*task, bit); found.mcus > 0) return found;
  }
  return {};
}

Speculation::Record Speculation::find_in(const Task& task, uint32_t bit) const {
  if (task.last_record < 0 || records_[task.last_record].end_bit <= bit) return {};
  int number = task.first_record;
  while (number != task.last_record && records_[number].end_bit <= bit)
    number = next_records_[number];
  Record record = records_[number];
  if (record.bit == bit) return record;
  if (record.bit > bit || record.end_bit - record.bit >= kNoteRange) return {};
  for (record.bit = bit; record.mcus > 0; --record.mcus, record.first_block += header_.mcu_blocks) {
    const BlockNote note = *memory_.note(record.first_block);
    if (note.bit == static_cast<uint16_t>(bit) && note.dc != kNoNote) break;
  }
  return record;
}

void Walk::start() {
  check_end_of_image(scan_.read(kernels_, header_.scan, Speculation::kRunBlocks + 1));
  at_ = {};
  stretch_bits_ = uint64_t{8} * scan_.size * kStretchBlocks / (all_mcus() * header_.mcu_blocks);
  advance();
}

void Walk::finish() {
  while (at_.mcu < all_mcus()) advance();
}

// Where the picture is plain, the same bits hold many more blocks, so each stretch takes its length
// from the one before.
void Walk::decode_stretch() {
  const uint64_t bits_left = 8 * scan_.size - at_.bit;
  const bool is_last = (all_mcus() - at_.mcu) * header_.mcu_blocks < kStretchBlocks * 3 / 2;
  uint64_t bits = is_last ? bits_left : std::clamp<uint64_t>(stretch_bits_, 1, bits_left);
  // Only a difference between the codes brings a stream to the right block of an MCU. Blank blocks
  // are all alike, so among them it may stay out of step for good.
  const auto& components = header_.components;
  const bool guesses = stretch_bits_ > kBlankBlockBits * kStretchBlocks &&
                       (header_.component_count == 1 ||
                        !std::ranges::equal(components[0].ac.symbols, components[1].ac.symbols));
  while (!speculation_.decode(at_.bit, static_cast<uint32_t>(at_.bit + bits), at_.mcu, guesses)) {
    require_valid(bits > 1);
    bits = divide_up<uint64_t>(bits, 8);
  }
  stretch_bits_ = std::min(4 * bits, bits * kStretchBlocks / speculation_.blocks_used());
}

// Decodes and checks the next stretch. Unless it is sound, the position stays where it was.
void Walk::advance() {
  forget();
  pieces_.clear();
  const auto all_bits = static_cast<uint32_t>(8 * scan_.size);
  require_valid(at_.bit < all_bits);
  decode_stretch();
  Position at = at_;
  while (at.mcu < all_mcus()) {
    const Speculation::Record record = speculation_.find(at.bit);
    if (record.mcus == 0) break;
    take(record, at);
  }
  require_valid(at.mcu > at_.mcu && at.bit <= all_bits);
  if (at.mcu == all_mcus()) {
    require_valid(at.restarts == scan_.restarts.size());
    at.dc = {};
    write_checkpoint(at);
  }
  first_held_ = std::exchange(at_, at).mcu;
}

// Moves over a record that starts at the position, as far as the next restart.
void Walk::take(Speculation::Record record, Position& at) {
  const int before_restart = header_.mcus_before_restart(at.mcu);
  const int mcus = std::min({record.mcus, before_restart, all_mcus() - at.mcu});
  const int end_mcu = at.mcu + mcus, end_block = record.first_block + mcus * header_.mcu_blocks;
  BlockNote* note = speculation_.memory().note(record.first_block);
  std::array<int, kMaxComponents> dc = at.dc;
  uint32_t farthest = 0;
  while (at.mcu < end_mcu) {
    if (at.mcu == at.checkpoint_mcu) {
      at.bit += static_cast<uint16_t>(note->bit - at.bit);
      at.dc = dc;
      write_checkpoint(at);
    }
    const int count = std::min(end_mcu, at.checkpoint_mcu) - at.mcu;
    uint32_t bit = at.bit;
    for_each_block(header_, count, [&](int component) {
      if (component == 0) bit += static_cast<uint16_t>(note->bit - bit);
      dc[component] += note->dc;
      // A note that is missing is out of range too.
      farthest = std::max<uint32_t>(farthest, dc[component] + Checkpoint::kMaxDc);
      note++->dc = static_cast<int16_t>(dc[component]);
    });
    at.bit = bit;
    at.mcu += count;
  }
  require_valid(farthest <= 2 * Checkpoint::kMaxDc);
  require_valid(mcus < record.mcus ? note->dc != Speculation::kNoNote : record.ends_soundly);
  at.bit = mcus < record.mcus ? at.bit + static_cast<uint16_t>(note->bit - at.bit) : record.end_bit;
  at.dc = dc;
  pieces_.push_back({end_mcu, end_block});
  if (mcus == before_restart && at.mcu < all_mcus()) {
    at.bit = round_up<uint32_t>(at.bit, 8);
    require_valid(at.restarts < scan_.restarts.size() &&
                  scan_.restarts[at.restarts++] == at.bit / 8);
    at.dc = {};
  }
}

// The walk counts bits of the unstuffed stream, and the index those of the file.
void Walk::write_checkpoint(Position& at) {
  const std::vector<uint32_t>& removed = scan_.removed.places;
  while (at.removed < removed.size() && removed[at.removed] <= at.bit / 8) ++at.removed;
  index_.checkpoints()[at.checkpoints++] = {at.bit + 8 * at.removed, at.dc[0], at.dc[1], at.dc[2]};
  const int step = std::min(index_.spacing(), header_.mcus.width - at.checkpoint_column);
  at.checkpoint_mcu += step;
  at.checkpoint_column += step;
  if (at.checkpoint_column == header_.mcus.width) at.checkpoint_column = 0;
}

void Walk::copy(int first, int count, int16_t* to) {
  const BlockMemory& memory = speculation_.memory();
  for (const int end = first + count; first < end;) {
    while (at_.mcu <= first) advance();
    const Piece piece = *std::ranges::upper_bound(pieces_, first, {}, &Piece::end_mcu);
    const int mcus = std::min(end, piece.end_mcu) - first, blocks = mcus * header_.mcu_blocks;
    const int first_block = piece.end_block - (piece.end_mcu - first) * header_.mcu_blocks;
    std::copy_n(memory.block(first_block), blocks * kBlockSize, to);
    const BlockNote* const notes = memory.note(first_block);
    for (int i = 0; i < blocks; ++i, to += kBlockSize) *to = notes[i].dc;
    first += mcus;
  }
}

}  // namespace stoker::jpeg
