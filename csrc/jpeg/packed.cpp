#include "jpeg/packed.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace stoker::jpeg {
namespace {

constexpr size_t kMaxPackedBlock =
    sizeof(packed::Head) + sizeof(uint64_t) + kBlockSize * packed::kOutlierBytes;

packed::Frame frame_of(const Header& header, int orientation) {
  packed::Frame frame{header.size, header.component_count, orientation, {}, {}};
  for (int c = 0; c < header.component_count; ++c) {
    frame.blocks[c] = header.components[c].blocks;
    frame.quantisers[c] = header.components[c].quantisers;
  }
  return frame;
}

// A bit for each place whose value passes the test. The bytes are made in a loop that vectorises,
// and a multiplication gathers eight of them.
template <class Test>
uint64_t places_where(const int16_t* block, Test test) {
  uint8_t passed[kBlockSize];
  for (int place = 0; place < kBlockSize; ++place) passed[place] = test(block[place]);
  uint64_t places = 0;
  for (int first = 0; first < kBlockSize; first += 8) {
    uint64_t eight;
    std::memcpy(&eight, passed + first, sizeof eight);
    places |= eight * 0x0102040810204080 >> 56 << first;
  }
  return places;
}

// Returns the end of the body.
uint8_t* pack_block(const int16_t* block, uint8_t* head_at, uint8_t* body) {
  const auto top = static_cast<packed::Head>(block[0] * (1 << packed::kLengthBits));
  const bool dc_fits = top >> packed::kLengthBits == block[0];
  const uint64_t large = places_where(block, [](int16_t value) { return int8_t(value) != value; });
  const uint64_t nonzero = places_where(block, [](int16_t value) { return value != 0; });
  uint64_t outliers = (large & ~uint64_t{1}) | !dc_fits, small = nonzero & ~large & ~uint64_t{1};
  const uint64_t mask = small | (outliers != 0);
  const int length = divide_up(64 - std::countl_zero(mask), 8);
  const auto head = static_cast<packed::Head>(top | length);
  std::memcpy(head_at, &head, sizeof head);
  std::memcpy(body, &mask, sizeof mask);
  for (body += length; small != 0; small &= small - 1)
    *body++ = static_cast<uint8_t>(block[std::countr_zero(small)]);
  for (; outliers != 0; body += packed::kOutlierBytes) {
    const int place = std::countr_zero(outliers);
    outliers &= outliers - 1;
    body[0] = static_cast<uint8_t>(place | (outliers ? packed::kMoreOutliers : 0));
    std::memcpy(body + 1, block + place, sizeof *block);
  }
  return body;
}

}  // namespace

Bytes Packer::pack(Bands& bands, int orientation) {
  const Header& header = bands.header();
  const packed::Frame frame = frame_of(header, orientation);
  const size_t tiles = size_t(packed::tiles_across(header)) * header.mcus.height;
  size_ = sizeof frame + (tiles + 1) * sizeof(packed::Offset);
  make_room(0);
  std::memcpy(bytes_.data(), &frame, sizeof frame);
  size_t noted = sizeof frame;
  const auto note_offset = [&] {
    const auto offset = static_cast<packed::Offset>(size_);
    std::memcpy(&bytes_[std::exchange(noted, noted + sizeof offset)], &offset, sizeof offset);
  };
  bands.open(Box::whole(header.mcus));
  for (Range rows{}; rows.end < header.mcus.height;) {
    rows = bands.decode_next();
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = 0; x < header.mcus.width; x += packed::tile_mcus(header)) {
        note_offset();
        add_tile(bands, y, x);
      }
    }
  }
  note_offset();
  return {bytes_.data(), size_};
}

// A row's last tile has room for as many heads as the others.
void Packer::add_tile(const Bands& bands, int row, int first_column) {
  const Header& header = bands.header();
  const int end_column = std::min(first_column + packed::tile_mcus(header), header.mcus.width);
  uint8_t* head = make_room(packed::tile_blocks(header) * kMaxPackedBlock);
  uint8_t* body = std::fill_n(head, packed::tile_blocks(header) * sizeof(packed::Head), 0);
  for (int x = first_column; x < end_column; ++x) {
    const int16_t* const mcu = bands.row(row) + bands.offset(x);
    for (int i = 0; i < header.mcu_blocks; ++i, head += sizeof(packed::Head))
      body = pack_block(mcu + i * kBlockSize, head, body);
  }
  size_ = body - bytes_.data();
}

uint8_t* Packer::make_room(size_t bytes) {
  const size_t needed = size_ + bytes + kMaxVector;
  if (bytes_.size() < needed) bytes_.resize(needed + needed / 2);
  return &bytes_[size_];
}

int PackedBands::read(Bytes packed) {
  packed::Frame frame;
  std::memcpy(&frame, (packed_ = packed).data(), sizeof frame);
  own_header_.size = frame.size;
  own_header_.component_count = frame.component_count;
  for (int c = 0; c < frame.component_count; ++c) {
    own_header_.components[c].blocks = frame.blocks[c];
    own_header_.components[c].quantisers = frame.quantisers[c];
  }
  own_header_.lay_out_mcus();
  return frame.orientation;
}

Range PackedBands::widened(Range wanted) const {
  return {wanted.begin - wanted.begin % packed::tile_mcus(header_), wanted.end};
}

void PackedBands::fill(Range rows) {
  const int count = columns_.size() * header_.mcu_blocks;
  for (int y = rows.begin; y < rows.end; ++y) {
    const Bytes following = tiles_of(std::min(y + 1, wanted_.y.end - 1));
    kernels_.unpack_blocks(tiles_of(y).data(), packed::tile_blocks(header_), count, following,
                           row(y));
  }
}

Bytes PackedBands::tiles_of(int row) const {
  const auto offset = [&](int tile) {
    const size_t number = size_t(row) * packed::tiles_across(header_) + tile;
    packed::Offset found;
    std::memcpy(&found, &packed_[sizeof(packed::Frame) + number * sizeof found], sizeof found);
    return found;
  };
  const int mcus = packed::tile_mcus(header_);
  const size_t begin = offset(columns_.begin / mcus), end = offset(divide_up(columns_.end, mcus));
  return packed_.subspan(begin, end - begin);
}

}  // namespace stoker::jpeg
