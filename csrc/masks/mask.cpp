#include "masks/mask.h"

#include <cstring>

namespace stoker {
namespace {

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

template <class From, class To>
void move_warped(const Kernels& kernels, const MaskView from, const PixelMap& map, To* to) {
  const auto [width, height] = map.size();
  std::vector<int32_t> columns(width), rows(width);
  for (int y = 0; y < height; ++y) {
    map.locate(kernels, y, columns.data(), rows.data());
    for (size_t mask = 0; mask < from.count; ++mask) {
      To* const __restrict line = to + (mask * height + y) * width;
      for (int x = 0; x < width; ++x) {
        line[x] = columns[x] < 0
                      ? fill_as<To>(map.fill(columns[x]))
                      : To(mask_row<From>(from, mask, rows[x])[columns[x] - from.window.x.begin]);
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
