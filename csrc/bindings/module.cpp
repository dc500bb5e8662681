#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/permutation.h"
#include "bindings/bindings.h"
#include "simd/kernels.h"

namespace stoker {
namespace {

void shuffle_into(nb::ndarray<int64_t, nb::ndim<1>, nb::device::cpu> indices, uint64_t size,
                  uint64_t seed, uint64_t epoch, uint64_t start) {
  if (start + indices.size() > size) throw std::out_of_range("position past the end of the epoch");
  const Permutation order(size, make_key({kShuffling, seed, epoch}));
  for (size_t i = 0; i < indices.size(); ++i) indices(i) = order[start + i];
}

uint64_t python_seed(uint64_t seed, uint64_t epoch, uint64_t position, uint64_t use) {
  return make_key({kSeedingPython, seed, epoch, position, use});
}

}  // namespace
}  // namespace stoker

NB_MODULE(_core, module) {
  // A daemon thread, or the copy of one after a fork, may rightly hold objects at exit.
  nanobind::set_leak_warnings(false);
  module.def("instruction_sets", &stoker::instruction_sets);
  module.def("shuffle_into", &stoker::shuffle_into);
  module.def("python_seed", &stoker::python_seed);
  stoker::bind_plan(module);
  stoker::bind_mixing(module);
  stoker::bind_engine(module);
}
