#include "boxes/moves.h"

namespace stoker {
namespace {

Corners shifted(Corners box, Box window) {
  const auto x = float(window.x.begin), y = float(window.y.begin);
  return {box.left - x, box.top - y, box.right - x, box.bottom - y};
}

Corners clamped(Corners box, Size canvas) {
  const auto across = [&](float x) { return std::clamp(x, 0.f, float(canvas.width)); };
  const auto down = [&](float y) { return std::clamp(y, 0.f, float(canvas.height)); };
  return {across(box.left), down(box.top), across(box.right), down(box.bottom)};
}

Corners scaled(Corners box, Size from, Size to) {
  const auto x = float(double(to.width) / from.width), y = float(double(to.height) / from.height);
  return {box.left * x, box.top * y, box.right * x, box.bottom * y};
}

Corners moved(const Move& move, Corners box) {
  const auto width = float(move.input.width), height = float(move.input.height);
  switch (move.kind) {
    case Move::kCrop:
      return shifted(box, move.output);
    case Move::kResize:
      return scaled(box, move.input, move.output.size());
    case Move::kMirror:
      return {width - box.right, box.top, width - box.left, box.bottom};
    default:
      return {box.left, height - box.bottom, box.right, height - box.top};
  }
}

}  // namespace

void move_boxes(const Move& move, bool clamps, std::span<Corners> boxes) {
  for (Corners& box : boxes) {
    box = moved(move, box);
    if (clamps && move.kind == Move::kCrop) box = clamped(box, move.output.size());
  }
}

}  // namespace stoker
