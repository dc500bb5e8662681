#pragma once

#include <nanobind/ndarray.h>

#include <memory>

#include "base/counters.h"
#include "bindings/bindings.h"

namespace stoker {

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pixels = nb::ndarray<const uint8_t, nb::device::cpu>;

// The last three dimensions are height, width and channels.
inline PixelView to_view(const Pixels& pixels) {
  const size_t channel = pixels.ndim() - 1;
  if (pixels.ndim() < 3 || pixels.size() == 0 ||
      (pixels.shape(channel) != 1 && pixels.shape(channel) != kRgb) ||
      std::max(pixels.shape(channel - 1), pixels.shape(channel - 2)) >= 1 << 28)
    throw std::invalid_argument("expected pixels of one or three channels");
  return {pixels.data(),
          {int(pixels.shape(channel - 1)), int(pixels.shape(channel - 2))},
          int(pixels.shape(channel)),
          pixels.stride(channel - 2),
          pixels.stride(channel - 1),
          pixels.stride(channel)};
}

// Returns a finished image as (bytes, height, width).
inline nb::tuple to_python(OwnedImage image, const OutputFormat& format) {
  auto* const owned = new OwnedImage(std::move(image));
  const nb::capsule owner(owned,
                          [](void* held) noexcept { delete static_cast<OwnedImage*>(held); });
  const Size size = owned->size;
  const nb::ndarray<nb::numpy, uint8_t> bytes(owned->data.get(), {format.image_bytes(size)}, owner);
  return nb::make_tuple(bytes, size.height, size.width);
}

// Returns a NumPy array, which has rows of `columns` values if that is given.
template <class T>
nb::object to_array(std::vector<T> values, size_t columns = 0) {
  auto* const owned = new std::vector<T>(std::move(values));
  const nb::capsule owner(owned,
                          [](void* held) noexcept { delete static_cast<std::vector<T>*>(held); });
  const size_t shape[] = {owned->size() / std::max<size_t>(columns, 1), columns};
  return nb::cast(nb::ndarray<nb::numpy, T>(owned->data(), columns ? 2 : 1, shape, owner));
}

inline nb::dict stage_seconds(const Counters& counters) {
  nb::dict seconds;
  for (int stage = 0; stage < kStages; ++stage)
    seconds[kStageNames[stage]] = counters.nanoseconds[stage] / 1e9;
  return seconds;
}

// Does what os.fsencode does, without a call in Python for every sample.
inline std::string to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (!PyUnicode_FSConverter(path.ptr(), &encoded)) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

inline Bytes to_bytes(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

}  // namespace stoker
