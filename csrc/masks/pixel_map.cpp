#include "masks/pixel_map.h"

#include <cmath>
#include <numeric>

#include "simd/vectorised.h"

namespace stoker {
namespace {

using Axis = std::vector<int32_t>;

// torch resizes with another kernel if the result's height and width add up to no more than this.
constexpr int kSmallResize = 128;

Padding padding_of(const Move& crop) {
  const auto names = enum_names(Padding{});
  const std::string_view name = crop.detail<const char*>("border");
  return Padding(std::ranges::find(names, name) - names.begin());
}

Axis cropped_axis(const Axis& axis, int start, int length, Padding mode, int32_t mark) {
  const int side = int(axis.size());
  const Border border{mode};
  Axis result(length);
  for (int i = 0; i < length; ++i) {
    const int source = border.source(start + i, side);
    result[i] = source == start + i || mode != Padding::kConstant ? axis[source] : mark;
  }
  return result;
}

// torch computes in float32, and its two kernels for "nearest-exact" round differently.
Axis resized_axis(const Axis& axis, int length, bool is_exact, bool is_small) {
  const int side = int(axis.size());
  const float scale = float(side) / float(length);
  Axis result(length);
  for (int i = 0; i < length; ++i) {
    const float place = !is_exact  ? i * scale
                        : is_small ? (i + 0.5f) * scale
                                   : std::max(std::fma(scale, i + 0.5f, -0.5f), 0.f) + 0.5f;
    result[i] = axis[std::min(int(place), side - 1)];
  }
  return result;
}

PixelMap::Grid grid_of(const Move& warp, int32_t mark) {
  const auto& matrix = warp.detail<TraceValue::List>("tensor_matrix");
  const auto at = [&](size_t i) { return float(std::get<double>(matrix.at(i).value)); };
  const float x = 0.5f * warp.input.width, y = 0.5f * warp.input.height;
  const bool is_perspective = matrix.size() == 8;
  const Point from_centre{0.5 - 0.5 * warp.output.width, 0.5 - 0.5 * warp.output.height};
  return {.across = {at(0) / x, at(1) / x, at(2) / x},
          .down = {at(3) / y, at(4) / y, at(5) / y},
          .depth = {is_perspective ? at(6) : 0, is_perspective ? at(7) : 0},
          .is_perspective = is_perspective,
          .first = is_perspective ? Point{0.5, 0.5} : from_centre,
          .input = warp.input,
          .mark = mark};
}

// Takes points from a warp's output to its input. The fused multiply-adds are where torch has them.
template <bool kIsPerspective>
STOKER_INLINE void follow_grid(PixelMap::Grid grid, int count, int32_t* __restrict columns,
                               int32_t* __restrict rows) {
  const float width = grid.input.width, height = grid.input.height;
  const float left = grid.first.x, top = grid.first.y;
  for (int i = 0; i < count; ++i) {
    const float x = left + columns[i], y = top + rows[i];
    float u = x * grid.across[0] + y * grid.across[1] + grid.across[2];
    float v = x * grid.down[0] + y * grid.down[1] + grid.down[2];
    if constexpr (kIsPerspective) {
      const float depth = x * grid.depth[0] + y * grid.depth[1] + 1;
      u = u / depth - 1;
      v = v / depth - 1;
    }
    u = std::nearbyint(__builtin_fmaf(u + 1, 0.5f * width, -0.5f));
    v = std::nearbyint(__builtin_fmaf(v + 1, 0.5f * height, -0.5f));
    const bool is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height);
    const int32_t column = int32_t(is_inside ? u : float(grid.mark));
    columns[i] = columns[i] < 0 ? columns[i] : column;
    rows[i] = int32_t(is_inside ? v : 0.f);
  }
}

int32_t column_or_mark(int32_t column, int32_t row) {
  return row < 0 ? std::min(column, row) : column;
}

Range sources_of(const Axis& axis) {
  Range range{kMaxSide, 0};
  for (const int32_t i : axis) {
    if (i >= 0) range = range.hull({i, i + 1});
  }
  return range.size() > 0 ? range : Range{0, 1};
}

}  // namespace

void PixelMap::build(const Moves& moves, std::span<const MaskRule> rules, Size input) {
  input_ = input;
  stages_.clear();
  fills_.clear();
  add_stage(input, {});
  for (const Move& move : moves) {
    if (move.op < rules.size()) add(move, rules[move.op]);
  }
  column_runs_.clear();
  const Axis& all = columns();
  for (int x = 0; x < std::ssize(all); ++x) {
    if (x == 0 || std::min(all[x], 0) != std::min(all[x - 1], 0)) column_runs_.push_back({x, x});
    ++column_runs_.back().end;
  }
}

void PixelMap::add_stage(Size size, const Grid& grid) {
  stages_.push_back({grid, Axis(size.width), Axis(size.height)});
  for (Axis* axis : {&stages_.back().columns, &stages_.back().rows})
    std::iota(axis->begin(), axis->end(), 0);
}

void PixelMap::add(const Move& move, MaskRule rule) {
  const int32_t mark = ~int32_t(fills_.size());
  fills_.push_back(rule.fill);
  const std::string_view kind = move.kind;
  const auto [width, height] = move.output;
  Axis &across = stages_.back().columns, &down = stages_.back().rows;
  if (kind == "flip") {
    std::ranges::reverse(move.detail<bool>("horizontal") ? across : down);
  } else if (kind == "resize") {
    const bool is_small = width + height <= kSmallResize;
    across = resized_axis(across, width, rule.nearest_exact, is_small);
    down = resized_axis(down, height, rule.nearest_exact, is_small);
  } else if (kind == "crop") {
    across = cropped_axis(across, move.detail<int>("left"), width, padding_of(move), mark);
    down = cropped_axis(down, move.detail<int>("top"), height, padding_of(move), mark);
  } else {
    add_stage(move.output, grid_of(move, mark));
  }
}

Box PixelMap::window() const { return {sources_of(columns()), sources_of(rows())}; }

void PixelMap::locate(const Kernels& kernels, int y, int32_t* columns, int32_t* rows) const {
  const int count = size().width;
  const Stage* stage = &stages_.back();
  const int32_t row = stage->rows[y];
  std::ranges::transform(stage->columns, columns,
                         [row](int32_t column) { return column_or_mark(column, row); });
  std::fill_n(rows, count, row);
  while (stage != stages_.data()) {
    stage->grid.is_perspective
        ? run_vectorised<follow_grid<true>>(kernels, stage->grid, count, columns, rows)
        : run_vectorised<follow_grid<false>>(kernels, stage->grid, count, columns, rows);
    --stage;
    const int32_t *const across = stage->columns.data(), *const down = stage->rows.data();
    for (int x = 0; x < count; ++x) {
      const int32_t column = columns[x];
      if (column < 0) continue;
      const int32_t source_row = rows[x] = down[rows[x]];
      columns[x] = column_or_mark(across[column], source_row);
    }
  }
}

}  // namespace stoker
