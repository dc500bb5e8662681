#include "masks/mask.h"

#include <cstring>

namespace stoker {
namespace {

// Most pieces of this length miss an object altogether, and are then only cleared.
constexpr int kShortPiece = 64;

template <class T>
const T* mask_row(const MaskView& from, size_t mask, int y) {
  const ptrdiff_t offset = mask * from.mask_stride + (y - from.window.y.begin) * from.row_stride;
  return reinterpret_cast<const T*>(from.data + offset);
}

template <class From, class To>
void move_aligned(const MaskView& from, size_t mask, const PixelMap& map, To* to) {
  const auto [width, height] = map.size();
  const int32_t *const rows = map.rows().data(), *const columns = map.columns().data();
  const int left = from.window.x.begin;
  for (int y = 0; y < height; ++y, to += width) {
    if (y > 0 && rows[y] == rows[y - 1]) {
      std::memcpy(to, to - width, width * sizeof(To));
      continue;
    }
    for (const auto [begin, end] : map.column_runs()) {
      To* const __restrict line = to;
      if (const int32_t mark = std::min(rows[y], columns[begin]); mark < 0) {
        std::fill(line + begin, line + end, fill_as<To>(map.fill(mark)));
        continue;
      }
      const From* const __restrict labels = mask_row<From>(from, mask, rows[y]);
#pragma GCC unroll 4
      for (int x = begin; x < end; ++x) line[x] = To(labels[columns[x] - left]);
    }
  }
}

// A stretch of a row of the result, which is all one padding or all from the input.
struct Piece {
  Range columns;
  int32_t mark;   // It is negative for padding.
  Box sources{};  // It is set only for masks that have extents.
};

void split_row(std::span<const int32_t> columns, int longest, std::vector<Piece>& pieces) {
  pieces.clear();
  for (int x = 0, width = int(columns.size()); x < width;) {
    const int begin = x, mark = std::min(columns[x], 0), last = std::min(x + longest, width);
    while (x < last && std::min(columns[x], 0) == mark) ++x;
    pieces.push_back({{begin, x}, mark});
  }
}

Range range_of(const int32_t* values, Range places) {
  Range range{kMaxSide, 0};
  for (int i = places.begin; i < places.end; ++i) range = range.hull({values[i], values[i] + 1});
  return range;
}

bool overlap(Box a, Box b) {
  const Size common = a.intersection(b).size();
  return common.width > 0 && common.height > 0;
}

template <class From, class To>
void move_warped(const Kernels& kernels, const MaskView from, const PixelMap& map, To* to) {
  const auto [width, height] = map.size();
  const ptrdiff_t stride = from.row_stride / sizeof(From);
  const ptrdiff_t origin = from.window.y.begin * stride + from.window.x.begin;
  std::vector<int32_t> row_memory(2 * size_t(width));
  int32_t *const columns = row_memory.data(), *const rows = columns + width;
  std::vector<Piece> pieces;
  for (int y = 0; y < height; ++y) {
    map.locate(kernels, y, columns, rows);
    split_row({columns, size_t(width)}, from.extents ? kShortPiece : width, pieces);
    for (Piece& piece : pieces) {
      if (from.extents)
        piece.sources = {range_of(columns, piece.columns), range_of(rows, piece.columns)};
    }
    for (size_t mask = 0; mask < from.count; ++mask) {
      const From* const __restrict labels = mask_row<From>(from, mask, from.window.y.begin);
      To* const __restrict line = to + (mask * height + y) * width;
      for (const Piece& piece : pieces) {
        const auto [begin, end] = piece.columns;
        if (piece.mark < 0) {
          std::fill(line + begin, line + end, fill_as<To>(map.fill(piece.mark)));
        } else if (from.extents && !overlap(piece.sources, from.extents[mask])) {
          std::fill(line + begin, line + end, To{});
        } else {
          for (int x = begin; x < end; ++x)
            line[x] = To(labels[rows[x] * stride + columns[x] - origin]);
        }
      }
    }
  }
}

template <class From, class To>
void move_as(const Kernels& kernels, const MaskView& from, const PixelMap& map, To* to) {
  if constexpr (std::is_same_v<From, To> || std::is_same_v<From, uint8_t> ||
                std::is_same_v<From, int32_t>) {
    if (!map.is_aligned()) return move_warped<From>(kernels, from, map, to);
    const size_t pixels = size_t(map.size().width) * map.size().height;
    for (size_t mask = 0; mask < from.count; ++mask)
      move_aligned<From, To>(from, mask, map, to + mask * pixels);
  } else {
    throw std::invalid_argument("only masks of uint8 or int32 can be converted");
  }
}

}  // namespace

void move_masks(const Kernels& kernels, const MaskView& from, const PixelMap& map, LabelType type,
                void* to) {
  with_label_type(from.type, [&]<class From>(From) {
    with_label_type(type,
                    [&]<class To>(To) { move_as<From>(kernels, from, map, static_cast<To*>(to)); });
  });
}

}  // namespace stoker
