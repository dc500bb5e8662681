#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/inflater.h"
#include "base/permutation.h"
#include "bindings/arrays.h"
#include "png/chunks.h"
#include "simd/kernels.h"

namespace stoker {
namespace {

template <class T>
using Numbers = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<uint64_t> below(uint64_t size, Numbers<int64_t> places) {
  const std::span positions(reinterpret_cast<uint64_t*>(places.data()), places.size());
  if (std::ranges::any_of(positions, [&](uint64_t position) { return position >= size; }))
    throw std::out_of_range("position past the end of the epoch");
  return positions;
}

void shuffle_in_place(Numbers<int64_t> places, uint64_t size, uint64_t seed, uint64_t epoch) {
  Permutation(size, make_key({kShuffling, seed, epoch})).apply(below(size, places));
}

void unshuffle_in_place(Numbers<int64_t> elements, uint64_t size, uint64_t seed, uint64_t epoch) {
  const Permutation permutation(size, make_key({kShuffling, seed, epoch}));
  for (uint64_t& element : below(size, elements)) element = permutation.position_of(element);
}

void draw_uniform(Numbers<const int64_t> places, Numbers<double> to, uint64_t seed,
                  uint64_t epoch) {
  if (to.size() != places.size()) throw std::invalid_argument("each place needs a number");
  const uint64_t key = make_key({kWeighting, seed, epoch});
  for (size_t i = 0; i < places.size(); ++i) to(i) = Random(extend_key(key, places(i))).uniform();
}

uint64_t python_seed(uint64_t seed, uint64_t epoch, uint64_t position, uint64_t use) {
  return make_key({kSeedingPython, seed, epoch, position, use});
}

// If a release of the package is laid out differently, Pillow and zlib do the inflater's work.
void load_inflater() {
  const nanobind::object none = nanobind::none();
  const auto extension = nanobind::getattr(nanobind::module_::import_("deflate"), "_deflate", none);
  const auto path = nanobind::getattr(extension, "__file__", none);
  if (!path.is_none()) Inflater::load(to_path(path));
}

}  // namespace
}  // namespace stoker

NB_MODULE(_core, module) {
  // A daemon thread, or the copy of one after a fork, may rightly hold objects at exit.
  nanobind::set_leak_warnings(false);
  stoker::load_inflater();
  module.def("set_png_text_limit", &stoker::png::set_text_limit);
  module.def("instruction_sets", &stoker::instruction_sets);
  module.def("shuffle_in_place", &stoker::shuffle_in_place, nanobind::arg().noconvert(),
             nanobind::arg(), nanobind::arg(), nanobind::arg());
  module.def("unshuffle_in_place", &stoker::unshuffle_in_place, nanobind::arg().noconvert(),
             nanobind::arg(), nanobind::arg(), nanobind::arg());
  module.def("draw_uniform", &stoker::draw_uniform);
  module.def("python_seed", &stoker::python_seed);
  stoker::bind_ops(module);
  stoker::bind_rendering(module);
  stoker::bind_draws(module);
  stoker::bind_cache(module);
  stoker::bind_engine(module);
  stoker::bind_fields(module);
}
