#pragma once

#include <algorithm>

#include "base/fields.h"
#include "pixels/image.h"

namespace stoker {

enum class Padding { kConstant, kEdge, kReflect, kSymmetric };
STOKER_ENUM_NAMES(Padding, "constant", "edge", "reflect", "symmetric")

// What lies outside an image, as numpy.pad has it.
struct Border {
  Padding mode = Padding::kConstant;
  Colour fill{};
  STOKER_FIELDS(Border, mode, fill)

  // Returns the pixel that position `i` repeats, along an axis of `side` pixels.
  int source(int i, int side) const {
    if (i >= 0 && i < side) return i;
    if (mode == Padding::kConstant || mode == Padding::kEdge || side == 1)
      return i < 0 ? 0 : side - 1;
    const int repeats_edge = mode == Padding::kSymmetric;
    const int period = 2 * (side - 1 + repeats_edge);
    const int folded = (i < 0 ? -i - repeats_edge : i) % period;
    return folded < side ? folded : period - repeats_edge - folded;
  }

  // Returns a range of all the pixels that `range` repeats. It is never empty, even for pure fill.
  Range sources(Range range, int side) const {
    int first = source(range.begin, side), last = source(range.end - 1, side);
    if (mode == Padding::kConstant || (range.begin >= 0 && range.end <= side))
      return {first, last + 1};
    last = first;
    for (int i = range.begin; i < range.end; ++i) {
      first = std::min(first, source(i, side));
      last = std::max(last, source(i, side));
    }
    return {first, last + 1};
  }
};

// A box to be cut from a picture and its border, where only a window of the picture is at hand.
struct PaddedCrop {
  Size picture;
  Box window;
  Box box;
  Border border;

  static PaddedCrop around(Size picture, int columns, int rows, Border border) {
    const Box box{{-columns, picture.width + columns}, {-rows, picture.height + rows}};
    return {picture, Box::whole(picture), box, border};
  }
};

}  // namespace stoker
