#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"

namespace stoker {
namespace {

void make_mixing(Mixing* mixing, nb::handle mix, uint64_t seed, uint64_t epoch, uint64_t start,
                 int count, std::pair<int, int> height_width) {
  const Size size{height_width.second, height_width.first};
  if (size.width <= 0 || size.height <= 0) throw std::invalid_argument("there is nothing to mix");
  new (mixing) Mixing{draw_blends(read_mix(mix), {seed, epoch, start, 0, count}, size), size};
}

template <class T>
std::vector<T> of_each(const Mixing& mixing, T Blend::* member) {
  std::vector<T> values;
  for (const Blend& blend : mixing.blends) values.push_back(blend.*member);
  return values;
}

std::optional<std::tuple<int, int, int, int>> box(const Mixing& mixing, size_t slot) {
  const std::optional<Box>& box = mixing.blends.at(slot).box;
  if (!box) return std::nullopt;
  return std::tuple(box->y.begin, box->x.begin, box->y.size(), box->x.size());
}

void apply(const Mixing& mixing, const std::string& simd, Memory images, nb::handle dtype,
           int channels, bool channels_last) {
  const ItemType type = read_item_type(dtype);
  const ReleasedGil release;
  mix_batch(kernels_for(simd), mixing.blends, {channels, mixing.size, channels_last}, type,
            {images.data(), images.size()});
}

}  // namespace

void bind_mixing(nb::module_& module) {
  nb::class_<Mixing>(module, "Mixing")
      .def("__init__", &make_mixing)
      .def_prop_ro("partners",
                   [](const Mixing& mixing) { return of_each(mixing, &Blend::partner); })
      .def_prop_ro("shares", [](const Mixing& mixing) { return of_each(mixing, &Blend::share); })
      .def("box", &box)
      .def("apply", &apply, nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace stoker
