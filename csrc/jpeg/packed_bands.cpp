#include "jpeg/packed_bands.h"

#include <cstring>

#include "jpeg/packed_format.h"

namespace stoker::jpeg {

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
  const int count = (cuts_.back() - cuts_.front()) * header_.mcu_blocks;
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
  const size_t begin = offset(cuts_.front() / mcus), end = offset(divide_up(cuts_.back(), mcus));
  return packed_.subspan(begin, end - begin);
}

}  // namespace stoker::jpeg
