#include "png/scanlines.h"

#include "base/crc32.h"
#include "cache/index_store.h"

namespace stoker::png {
namespace {

constexpr char kDamagedImage[] = "damaged PNG image data";

// One of the seven smaller pictures in which an interlaced file holds its pixels.
struct Pass {
  int left, top, step_across, step_down;

  // A pass with no columns has no rows either.
  Size size_in(Size image) const {
    const int width = divide_up(image.width - left, step_across);
    return {width, width ? divide_up(image.height - top, step_down) : 0};
  }
};

constexpr Pass kPasses[] = {{0, 0, 8, 8}, {4, 0, 8, 8}, {0, 4, 4, 8}, {2, 0, 4, 4},
                            {0, 2, 2, 4}, {1, 0, 2, 2}, {0, 1, 1, 2}};

// Puts a row of a pass in its places in a row of the image, which starts as zeros.
void spread_row(const uint8_t* from, int count, Pass pass, int pixel_bits, uint8_t* to) {
  const int bytes = pixel_bits / 8;
  for (ptrdiff_t i = 0, x = pass.left; i < count; ++i, x += pass.step_across) {
    for (int byte = 0; byte < bytes; ++byte) to[x * bytes + byte] = from[i * bytes + byte];
    if (bytes > 0) continue;
    const int shift = 8 - pixel_bits - x * pixel_bits % 8;
    to[x * pixel_bits / 8] |= packed_sample(from, i, pixel_bits) << shift;
  }
}

}  // namespace

void Scanlines::open(const Encoded& encoded, const Chunks& chunks) {
  encoded_ = encoded;
  chunks_ = &chunks;
  is_checked_ = false;
  rows_ = {nullptr, ptrdiff_t(chunks.row_bytes(chunks.size.width)), 0};
  if (!chunks.interlaced) deinterlaced_.reserve(0);  // This frees it if it is large.
  size_t stored = 0;
  for (const Bytes part : chunks.data) stored += part.size();
  if (inflated_bytes() > stored * Inflater::kBestRatio)
    throw Declined{"PNG that is too short for its size"};
}

void Scanlines::check() {
  if (is_checked_) return;
  context_.clock.enter(kLookUp);
  const std::span index(reinterpret_cast<uint8_t*>(index_.data()), sizeof index_);
  // As for JPEG, the store stays under 4% of the files' bytes. Each row of an interlaced file needs
  // its last pass, so an index would save nothing.
  const bool is_worth_it = !chunks_->interlaced && encoded_.file.size() * 39 / 1000 >=
                                                       sizeof index_ + IndexStore::kOverhead;
  IndexStore* const store = is_worth_it ? context_.index_store : nullptr;
  const Digest digest = store ? context_.kernels.digest(encoded_.file) : Digest{};
  if (store && store->load(digest, index)) {
    ++context_.counters.index_hits;
  } else {
    if (encoded_.checksum && crc32(encoded_.file) != *encoded_.checksum)
      throw Declined{"wrong checksum"};
    read_all(store != nullptr);
    ++context_.counters.index_misses;
    if (store) store->save(digest, index);
  }
  is_checked_ = true;
}

FilteredRows Scanlines::first_rows(int count) {
  check();
  // A stream cannot be resumed, so if a second window needs more rows, all are read for a third.
  if (rows_.count < count && (rows_.count > 0 || !read_start(count))) read_all(false);
  return rows_;
}

void Scanlines::read_all(bool makes_index) {
  context_.clock.enter(kInflate);
  const size_t bytes = inflated_bytes();
  rows_ = {inflated_.reserve(bytes), rows_.bytes, 0};
  if (inflate(bytes) != bytes) throw Declined{kDamagedImage};
  for (int part = 0; makes_index && part < kParts; ++part) index_[part] = checksum_of(part);
  if (chunks_->interlaced) {
    deinterlace();
  } else {
    unfilter_or_decline({rows_.start, rows_.bytes, chunks_->size.height});
  }
  rows_.count = chunks_->size.height;
}

// Reads the parts that hold the first `count` rows. Returns false if the whole has to be read.
//
// The stream is stopped by giving it too little room. libdeflate does not promise what it has
// written by then, and leaves out an uncompressed block that does not fit, so the index confirms
// it.
bool Scanlines::read_start(int count) {
  int parts = 1;
  while (first_row_of(parts) < count) ++parts;
  const size_t room = first_row_of(parts) * rows_.stride() + Inflater::kLongestMatch;
  if (room >= inflated_bytes()) return false;
  context_.clock.enter(kInflate);
  rows_.start = inflated_.reserve(inflated_bytes());
  inflate(room);
  for (int part = 0; part < parts; ++part) {
    if (checksum_of(part) != index_[part]) return false;
  }
  unfilter_or_decline({rows_.start, rows_.bytes, first_row_of(parts)});
  rows_.count = first_row_of(parts);
  return true;
}

void Scanlines::deinterlace() {
  uint8_t* next = rows_.start;
  const size_t bytes = chunks_->size.height * rows_.stride();
  rows_.start = deinterlaced_.reserve(bytes);
  std::memset(rows_.start, 0, bytes);
  for (const Pass pass : kPasses) {
    const Size size = pass.size_in(chunks_->size);
    if (size.height == 0) continue;
    const FilteredRows from{next, ptrdiff_t(chunks_->row_bytes(size.width)), size.height};
    unfilter_or_decline(from);
    for (int y = 0; y < size.height; ++y) {
      spread_row(from.data(y), size.width, pass, chunks_->samples() * chunks_->depth,
                 rows_.data(pass.top + y * pass.step_down));
    }
    next += from.count * from.stride();
  }
}

// Inflates the image into at most `room` bytes of the rows. libdeflate needs it in one piece.
std::optional<size_t> Scanlines::inflate(size_t room) {
  Bytes stream = chunks_->data[0];
  if (chunks_->data.size() > 1) {
    uint8_t* end = joined_.reserve(encoded_.file.size());
    for (const Bytes part : chunks_->data) end = std::ranges::copy(part, end).out;
    stream = {joined_.data(), end};
  }
  const auto written = inflater_.inflate(Inflater::kZlib, stream, {rows_.start, room});
  joined_.reserve(0);  // This frees it if it is large, before the output takes its memory.
  return written;
}

size_t Scanlines::inflated_bytes() const {
  const auto bytes_of = [this](Size size) {
    return (1 + chunks_->row_bytes(size.width)) * size.height;
  };
  if (!chunks_->interlaced) return bytes_of(chunks_->size);
  size_t bytes = 0;
  for (const Pass pass : kPasses) bytes += bytes_of(pass.size_in(chunks_->size));
  return bytes;
}

uint32_t Scanlines::checksum_of(int part) const {
  const Bytes bytes(rows_.start + first_row_of(part) * rows_.stride(),
                    rows_.start + first_row_of(part + 1) * rows_.stride());
  return context_.kernels.digest(bytes).low;
}

void Scanlines::unfilter_or_decline(FilteredRows rows) {
  context_.clock.enter(kUnfilter);
  if (!unfilter(context_.kernels, rows, chunks_->row_bytes(1))) throw Declined{kDamagedImage};
}

}  // namespace stoker::png
