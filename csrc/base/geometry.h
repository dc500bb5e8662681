#pragma once

#include <algorithm>

namespace stoker {

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

// The half-open interval [begin, end) along one axis.
struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  Range shifted(int by) const { return {begin + by, end + by}; }
  Range intersection(Range other) const {
    const int first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  bool operator==(const Range&) const = default;
};

struct Box {
  Range x;
  Range y;

  static Box whole(Size size) { return {{0, size.width}, {0, size.height}}; }
  Size size() const { return {x.size(), y.size()}; }
  bool operator==(const Box&) const = default;
};

}  // namespace stoker
