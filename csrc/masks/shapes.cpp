#include "masks/shapes.h"

#include <cmath>
#include <numeric>

namespace stoker {
namespace {

// pycocotools follows outlines on a grid that is this much finer than the pixels.
constexpr int kFineness = 5;
// In pixels: how far a polygon may lie outside its image, and how long its outline may be.
constexpr double kMaxOutside = 1 << 16, kMaxOutline = 1 << 22;
constexpr const char* kBadRuns = "its run lengths do not fill the image";

// Returns the first pixel whose centre is not before this line of the fine grid, or else `side`.
int first_pixel_from(int fine, int side) {
  return std::min((std::max(fine, 0) + kFineness / 2) / kFineness, side);
}

std::span<const int32_t> take_words(std::span<const int32_t>& words, size_t count) {
  if (count > words.size()) throw std::invalid_argument("the packed shapes are damaged");
  return std::exchange(words, words.subspan(count)).first(count);
}

template <class T>
void paint_background(const PixelMap& map, T* to) {
  const auto [width, height] = map.size();
  std::fill_n(to, size_t(width) * height, T{});
  for (int y = 0; y < height; ++y, to += width) {
    for (const auto [begin, end] : map.column_runs()) {
      const int32_t mark = std::min(map.rows()[y], map.columns()[begin]);
      if (mark < 0 && map.fill(mark) != 0)
        std::fill(to + begin, to + end, fill_as<T>(map.fill(mark)));
    }
  }
}

}  // namespace

void ShapePacker::add_polygon(std::span<const double> coordinates) {
  const double side = std::min(std::max(image_.width, image_.height), kMaxSide / 8);
  double outline = 0;
  for (size_t i = 0; i < coordinates.size(); ++i) {
    outline += i < 2 ? 0 : std::abs(coordinates[i] - coordinates[i - 2]);
    if (!(std::abs(coordinates[i]) < side + kMaxOutside && outline < kMaxOutline))
      throw std::invalid_argument("a polygon lies far outside its image");
  }
  ++words_[0];
  words_.push_back(int32_t(coordinates.size()));
  for (const double value : coordinates) words_.push_back(int32_t(kFineness * value + 0.5));
}

void ShapePacker::add_runs(std::span<const int64_t> lengths) {
  int64_t left = int64_t{image_.width} * image_.height;
  ++words_[0];
  words_.push_back(~int32_t(lengths.size()));
  for (const int64_t length : lengths) {
    if (length < 0 || length > std::min<int64_t>(left, INT32_MAX))
      throw std::invalid_argument(kBadRuns);
    left -= length;
    words_.push_back(int32_t(length));
  }
  if (left != 0) throw std::invalid_argument(kBadRuns);
}

// A number is up to seven characters of five bits, of which all but the last have a sixth bit set.
// It ends in a sign, and from the fourth on it is the difference from the last run but one.
void ShapePacker::add_runs(std::string_view text) {
  std::vector<int64_t> lengths;
  int64_t number = 0;
  int bits = 0;
  for (const char character : text) {
    const int64_t digit = character - '0';
    if (digit < 0 || digit >= 64 || bits > 30) throw std::invalid_argument(kBadRuns);
    number |= (digit & 31) << bits;
    bits += 5;
    if (digit & 32) continue;
    if (digit & 16) number -= int64_t{1} << bits;
    if (lengths.size() > 2) number += lengths[lengths.size() - 2];
    if (number < 0 || number > INT32_MAX) throw std::invalid_argument(kBadRuns);
    lengths.push_back(std::exchange(number, 0));
    bits = 0;
  }
  if (bits > 0) throw std::invalid_argument(kBadRuns);
  add_runs(lengths);
}

void ShapePainter::paint(const Kernels& kernels, std::span<const int32_t> words, size_t count,
                         const PixelMap& map, LabelType type, void* to) {
  if (map.is_aligned()) {
    return with_label_type(
        type, [&]<class T>(T) { paint_aligned(words, count, map, static_cast<T*>(to)); });
  }
  const Size size = map.input();
  const ptrdiff_t pixels = ptrdiff_t{size.width} * size.height;
  uint8_t* const whole = whole_masks_.reserve(count * pixels);
  unmoved_.build({}, {}, size);
  paint_aligned(words, count, unmoved_, whole);
  MaskView view{whole, LabelType::kUint8, Box::whole(size), size.width, count, pixels};
  view.extents = extents_.data();
  move_masks(kernels, view, map, type, to);
}

template <class T>
void ShapePainter::paint_aligned(std::span<const int32_t> words, size_t count, const PixelMap& map,
                                 T* to) {
  invert_columns(map);
  extents_.clear();
  for (; count > 0; --count, to += size_t(map.size().width) * map.size().height) {
    paint_background(map, to);
    Box& extent = extents_.emplace_back(Box{{kMaxSide, 0}, {kMaxSide, 0}});
    for (int parts = take_words(words, 1)[0]; parts > 0; --parts) {
      const int32_t length = take_words(words, 1)[0];
      const std::span<const int32_t> part = take_words(words, length < 0 ? ~length : length);
      crossings_.clear();
      if (length < 0) cross_runs(part, map.input());
      for (int i = 0, points = length / 2; i < points; ++i) {
        const int next = (i + 1) % points;
        cross_edge(part[2 * i], part[2 * i + 1], part[2 * next], part[2 * next + 1], map.input());
      }
      extent = extent.hull(paint_part(map, to));
    }
  }
}

void ShapePainter::invert_columns(const PixelMap& map) {
  first_shown_.assign(map.input().width, -1);
  next_shown_.resize(map.size().width);
  for (int x = 0; x < map.size().width; ++x) {
    if (const int32_t column = map.columns()[x]; column >= 0)
      next_shown_[x] = std::exchange(first_shown_[column], x);
  }
}

// Finds where an edge passes the centre of each column. pycocotools steps along the edge's longer
// axis from its lower end, and truncates the other coordinate.
void ShapePainter::cross_edge(int x0, int y0, int x1, int y1, Size image) {
  const bool is_flat = std::abs(x1 - x0) >= std::abs(y1 - y0);
  if (is_flat ? x0 > x1 : y0 > y1) {
    std::swap(x0, x1);
    std::swap(y0, y1);
  }
  if (x0 == x1) return;
  const double slope = is_flat ? double(y1 - y0) / (x1 - x0) : double(x1 - x0) / (y1 - y0);
  const auto across = [start = is_flat ? y0 : x0, slope](int step) {
    return int(start + slope * step + 0.5);
  };
  const int last = first_pixel_from(std::max(x0, x1), image.width);
  for (int column = first_pixel_from(std::min(x0, x1), image.width); column < last; ++column) {
    if (first_shown_[column] < 0) continue;
    const int before = kFineness * column + kFineness / 2;  // The centre lies just after this.
    int y;
    if (is_flat) {
      y = std::min(across(before - x0), across(before - x0 + 1));
    } else {
      const auto has_crossed = [&](int step) { return (across(step) > before) == (slope > 0); };
      int step = std::clamp(int((before + 0.5 - x0) / slope), 0, y1 - y0 - 1);
      while (step > 0 && has_crossed(step)) --step;
      while (step + 1 < y1 - y0 && !has_crossed(step + 1)) ++step;
      y = y0 + step;
    }
    crossings_.push_back({column, first_pixel_from(y, image.height)});
  }
}

// The runs go down each column in turn. They are outside and inside the object by turns.
void ShapePainter::cross_runs(std::span<const int32_t> lengths, Size image) {
  const int64_t height = image.height, pixels = height * image.width;
  int64_t begin = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    const int64_t end = std::clamp(begin + lengths[i], begin, pixels);
    for (int64_t column = begin / height; i % 2 && column * height < end; ++column) {
      const int64_t top = column * height;
      crossings_.push_back({int32_t(column), int32_t(std::max(begin, top) - top)});
      crossings_.push_back({int32_t(column), int32_t(std::min(end - top, height))});
    }
    begin = end;
  }
}

// Keeps one row of the result, and toggles its pixels on the way from one row of the image to the
// next. That works in either direction, so the rows may come in any order.
template <class T>
Box ShapePainter::paint_part(const PixelMap& map, T* to) {
  const auto [width, height] = map.size();
  const auto for_each_shown = [&](auto work) {
    for (const auto [column, row] : crossings_) {
      for (int x = first_shown_[column]; x >= 0; x = next_shown_[x]) work(x, row);
    }
  };
  // This is a counting sort. It leaves row r's columns between the starts r and r + 1.
  row_starts_.assign(map.input().height + 3, 0);
  Range columns{width, 0}, rows{kMaxSide, 0};
  for_each_shown([&](int x, int row) {
    ++row_starts_[row + 2];
    columns = columns.hull({x, x + 1});
    rows = rows.hull({row, row});
  });
  std::partial_sum(row_starts_.begin(), row_starts_.end(), row_starts_.begin());
  toggled_.resize(row_starts_.back());
  for_each_shown([&](int x, int row) { toggled_[row_starts_[row + 1]++] = x; });

  is_inside_.assign(width, 0);
  uint8_t* const __restrict is_inside = is_inside_.data();
  int32_t done = 0;
  for (int y = 0; y < height; ++y, to += width) {
    const int32_t row = map.rows()[y];
    if (row < rows.begin || row >= rows.end) continue;
    const int32_t due = row_starts_[row + 1];
    for (int32_t i = std::min(done, due); i < std::max(done, due); ++i) is_inside[toggled_[i]] ^= 1;
    done = due;
    T* const __restrict line = to;
    for (int x = columns.begin, end = columns.end; x < end; ++x)
      line[x] = is_inside[x] ? T(1) : line[x];
  }
  return {columns, rows};
}

}  // namespace stoker
