#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "cache/disk_shelf.h"
#include "cache/index_store.h"
#include "cache/memory_shelf.h"

namespace stoker {
namespace {

using Part = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Shelf* open_shelf(const std::string& simd, nb::handle path, bool mapped, uint64_t token,
                  uint64_t numbers, uint64_t max_bytes, uint64_t max_records) {
  const Shelf::Settings settings{token, numbers, max_bytes, max_records};
  const std::string file = to_path(path);
  const ReleasedGil release;
  if (mapped) return new MemoryShelf(file, settings);
  return new DiskShelf(kernels_for(simd), file, settings);
}

std::vector<bool> holds(const Shelf& shelf, const Indices& numbers) {
  std::vector<bool> held(numbers.size());
  for (size_t i = 0; i < held.size(); ++i) held[i] = numbers(i) >= 0 && shelf.holds(numbers(i));
  return held;
}

// It keeps the shelf alive, and must not be written to.
nb::object find(nb::handle self, uint64_t number) {
  auto scratch = std::make_unique<Buffer<uint8_t>>();
  Shelf& shelf = nb::cast<Shelf&>(self);
  const Bytes record = [&] {
    const ReleasedGil release;
    return shelf.find(number, *scratch);
  }();
  if (record.empty()) return nb::none();
  const nb::capsule read(scratch.release(), [](void* buffer) noexcept {
    delete static_cast<Buffer<uint8_t>*>(buffer);
  });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(const_cast<uint8_t*>(record.data()),
                                                  {record.size()}, nb::make_tuple(self, read)));
}

void put(Shelf& shelf, uint64_t number, const std::vector<Part>& parts) {
  std::vector<Bytes> spans;
  for (const Part& part : parts) spans.emplace_back(part.data(), part.size());
  const ReleasedGil release;
  shelf.put(number, spans);
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<IndexStore>(module, "IndexStore")
      .def("__init__",
           [](IndexStore* store, const std::string& simd, nb::handle stem, uint64_t samples,
              uint64_t budget) {
             new (store) IndexStore(kernels_for(simd), to_path(stem), samples, budget);
           })
      .def_prop_ro("problem", &IndexStore::problem);
  nb::class_<Shelf>(module, "Shelf")
      .def_static("open", &open_shelf, nb::rv_policy::take_ownership)
      .def("holds", &holds)
      .def("find", &find)
      .def("put", &put)
      .def("drop", &Shelf::drop)
      .def("has_room", &Shelf::has_room)
      .def_prop_ro("bytes", [](const Shelf& shelf) { return shelf.header().bytes; })
      .def_prop_ro("records", [](const Shelf& shelf) { return shelf.header().records; })
      .def_prop_ro("problem", &Shelf::problem);
}

}  // namespace stoker
