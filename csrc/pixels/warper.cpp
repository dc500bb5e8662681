#include "pixels/warper.h"

#include <limits>
#include <stdexcept>
#include <utility>

namespace stoker {
namespace {

// Returns the pixel that a coordinate falls in, or -1.
int pixel_at(double coordinate, int side) {
  return coordinate >= 0 && coordinate < side ? static_cast<int>(coordinate) : -1;
}

// The same for a coordinate in 16.16 fixed point.
int pixel_at(int64_t coordinate, int side) {
  return coordinate >= 0 && (coordinate >> 16) < side ? static_cast<int>(coordinate >> 16) : -1;
}

int64_t to_fixed(double value) { return static_cast<int64_t>(std::floor(value * 65536 + 0.5)); }

bool fits_fixed_point(const Matrix& m, Size size) {
  for (const int x : {0, size.width}) {
    for (const int y : {0, size.height}) {
      if (!(std::fabs(x * m[0] + y * m[1] + m[2]) < 32768) ||
          !(std::fabs(x * m[3] + y * m[4] + m[5]) < 32768))
        return false;
    }
  }
  return true;
}

// Pillow adds up its steps instead of multiplying, so rounding errors add up too.
template <int kCount, class Number>
void step_nearest(const Image from, std::array<Number, 6> m, const Colour fill, const Image to) {
  for (int y = 0; y < to.size.height; ++y, m[2] += m[1], m[5] += m[4]) {
    Number u = m[2], v = m[5];
    for (int x = 0; x < to.size.width; ++x, u += m[0], v += m[3]) {
      const int column = pixel_at(u, from.size.width), row = pixel_at(v, from.size.height);
      for (int c = 0; c < kCount; ++c)
        to.line(y, c)[x] = (column | row) < 0 ? fill[c] : from.line(row, c)[column];
    }
  }
}

template <int kCount>
void turn_nearest(Image from, const Warp& warp, Image to) {
  const Matrix& m = warp.matrix;
  const Colour fill = warp.fill.value_or(Colour{});
  if (fits_fixed_point(m, to.size)) {
    const std::array fixed{to_fixed(m[0]), to_fixed(m[1]), to_fixed(m[2] + m[0] / 2 + m[1] / 2),
                           to_fixed(m[3]), to_fixed(m[4]), to_fixed(m[5] + m[3] / 2 + m[4] / 2)};
    return step_nearest<kCount>(from, fixed, fill, to);
  }
  const Matrix centred{m[0], m[1], m[2] + m[1] / 2 + m[0] / 2,
                       m[3], m[4], m[5] + m[4] / 2 + m[3] / 2};
  step_nearest<kCount>(from, centred, fill, to);
}

// The kernels' offsets have 32 bits.
void check_bytes(int64_t bytes) {
  if (bytes > std::numeric_limits<int32_t>::max())
    throw std::invalid_argument("the image is too large to rotate, shear or shift");
}

}  // namespace

void Warper::run(const Kernels& kernels, Image from, const Warp& warp, Image to) {
  kernels_ = &kernels;
  if (warp.arithmetic != Arithmetic::kPillow)
    return kernels_->warp_as_tensor(with_margin(from, Padding::kConstant), warp, to);
  if (warp.tilt) return run_packed(from, warp, to);
  if (warp.filter == Filter::kNearest) {
    const bool only_scales = warp.matrix[1] == 0 && warp.matrix[3] == 0;
    if (only_scales) return scale_nearest(from, warp, to);
    return (from.channels == 1 ? turn_nearest<1> : turn_nearest<kRgb>)(from, warp, to);
  }
  if (warp.keeps_rows()) return kernels_->warp_rows(with_margin(from, Padding::kEdge), warp, to);
  if (warp.transposed().keeps_rows()) return run_transposed(from, warp, to);
  run_packed(from, warp, to);
}

void Warper::scale_nearest(Image from, const Warp& warp, const Image to) {
  const Matrix& m = warp.matrix;
  const Colour fill = warp.fill.value_or(Colour{});
  columns_.resize(to.size.width);
  double u = m[2] + m[0] / 2, v = m[5] + m[4] / 2;
  for (int& column : columns_) column = pixel_at(std::exchange(u, u + m[0]), from.size.width);
  const int* const columns = columns_.data();
  for (int y = 0; y < to.size.height; ++y, v += m[4]) {
    const int row = pixel_at(v, from.size.height);
    for (int c = 0; c < to.channels; ++c) {
      const uint8_t* const source = from.line(std::max(row, 0), c);
      uint8_t* const line = to.line(y, c);
      for (int x = 0; x < to.size.width; ++x)
        line[x] = (columns[x] | row) < 0 ? fill[c] : source[columns[x]];
    }
  }
}

// A vertical shear or shift becomes a horizontal one, which needs a quarter of the taps.
void Warper::run_transposed(Image from, const Warp& warp, Image to) {
  const Image turned = allocate_image(transposed_, from.size.transposed(), from.channels);
  kernels_->transpose_image(from, turned);
  const Image input = with_margin(turned, Padding::kEdge);
  const Image output = allocate_image(transposed_, to.size.transposed(), to.channels);
  kernels_->warp_rows(input, warp.transposed(), output);
  kernels_->transpose_image(output, to);
}

void Warper::run_packed(Image from, const Warp& warp, Image to) {
  const int64_t width = from.size.width + 2 * kWarpMargin;
  check_bytes(width * (from.size.height + 2 * kWarpMargin) * from.channels);
  kernels_->warp_squares(from, warp, packed_, to);
}

Image Warper::with_margin(Image image, Padding mode) {
  const auto crop = PaddedCrop::around(image.size, kWarpMargin, kWarpMargin, {mode});
  const Image padded = allocate_image(padded_, crop.box.size(), image.channels);
  check_bytes(padded.row_stride * padded.size.height);
  kernels_->crop_padded(image, crop, padded);
  return padded.window(Box::whole(image.size).shifted(kWarpMargin, kWarpMargin));
}

}  // namespace stoker
