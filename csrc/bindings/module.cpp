#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/permutation.h"
#include "bindings/bindings.h"
#include "simd/kernels.h"

namespace stoker {
namespace {

std::vector<uint64_t> shuffled(uint64_t size, uint64_t seed, uint64_t epoch, uint64_t start,
                               uint64_t stop) {
  if (stop > size) throw std::out_of_range("position past the end of the epoch");
  const Permutation order(size, make_key({kShuffling, seed, epoch}));
  std::vector<uint64_t> indices;
  for (uint64_t position = start; position < stop; ++position) indices.push_back(order[position]);
  return indices;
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
  module.def("shuffled", &stoker::shuffled);
  module.def("python_seed", &stoker::python_seed);
  stoker::bind_plan(module);
  stoker::bind_engine(module);
}
