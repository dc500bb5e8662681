#pragma once

#include <algorithm>

namespace stoker {

struct Size {
  int width = 0;
  int height = 0;

  Size transposed() const { return {height, width}; }
  bool operator==(const Size&) const = default;
};

struct Point {
  double x, y;
};

// The half-open interval [begin, end) along one axis.
struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  Range shifted(int by) const { return {begin + by, end + by}; }
  Range mirrored(int side) const { return {side - end, side - begin}; }
  Range intersection(Range other) const {
    const int first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  Range hull(Range other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
  bool operator==(const Range&) const = default;
};

struct Box {
  Range x;
  Range y;

  static Box whole(Size size) { return {{0, size.width}, {0, size.height}}; }
  static Box at(int left, int top, Size size) { return whole(size).shifted(left, top); }
  Size size() const { return {x.size(), y.size()}; }
  Box shifted(int across, int down) const { return {x.shifted(across), y.shifted(down)}; }
  // Returns the same box in the coordinates of a window.
  Box within(Box window) const { return shifted(-window.x.begin, -window.y.begin); }
  Box intersection(Box other) const { return {x.intersection(other.x), y.intersection(other.y)}; }
  Box hull(Box other) const { return {x.hull(other.x), y.hull(other.y)}; }
  bool operator==(const Box&) const = default;
};

}  // namespace stoker
