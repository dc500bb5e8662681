#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "cache/checksums.h"
#include "cache/disk_store.h"
#include "cache/index_store.h"
#include "cache/memory_store.h"
#include "engine/reader.h"

namespace stoker {
namespace {

using Part = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

CacheStore* open_store(const std::string& simd, nb::handle path, bool mapped, uint64_t token,
                       uint64_t numbers, uint64_t max_bytes, uint64_t max_records) {
  const CacheStore::Settings settings{token, numbers, max_bytes, max_records};
  const std::string file = to_path(path);
  const ReleasedGil release;
  if (mapped) return new MemoryStore(file, settings);
  return new DiskStore(kernels_for(simd), file, settings);
}

std::vector<bool> holds(const CacheStore& store, const Indices& numbers) {
  std::vector<bool> held(numbers.size());
  for (size_t i = 0; i < held.size(); ++i) held[i] = numbers(i) >= 0 && store.holds(numbers(i));
  return held;
}

// The array keeps the store alive and its record pinned. It must not be written to.
nb::object find(nb::handle self, uint64_t number) {
  struct Owner {
    nb::object store;  // It is destroyed after the reading.
    CacheStore::Reading reading;
  };
  auto owner = std::make_unique<Owner>();
  owner->store = nb::borrow(self);
  CacheStore& store = nb::cast<CacheStore&>(self);
  const Bytes record = [&] {
    const ReleasedGil release;
    return store.find(number, owner->reading);
  }();
  if (record.empty()) return nb::none();
  const nb::capsule capsule(owner.release(),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(const_cast<uint8_t*>(record.data()),
                                                  {record.size()}, capsule));
}

void put(CacheStore& store, uint64_t number, const std::vector<Part>& parts) {
  std::vector<Bytes> spans;
  for (const Part& part : parts) spans.emplace_back(part.data(), part.size());
  const ReleasedGil release;
  store.put(number, spans);
}

nb::bytes block_checksums(int64_t key, uint64_t first_block, const nb::bytes& content) {
  const Bytes data(static_cast<const uint8_t*>(content.data()), content.size());
  std::vector<uint64_t> sums;
  for (uint64_t at = 0; at < data.size(); at += kChecksumBlock) {
    const Bytes block = data.subspan(at, std::min<uint64_t>(kChecksumBlock, data.size() - at));
    sums.push_back(block_checksum(key, first_block++, block));
  }
  return nb::bytes(sums.data(), sums.size() * sizeof(uint64_t));
}

nb::object read_checksummed_bytes(int descriptor, uint64_t file_size, int64_t key, int64_t offset,
                                  int64_t length) {
  Buffer<uint8_t> buffer;
  const std::optional<Bytes> data = [&] {
    const ReleasedGil release;
    return read_checksummed(descriptor, file_size, key, offset, length, buffer);
  }();
  if (!data) return nb::none();
  return nb::bytes(data->data(), data->size());
}

std::pair<uint64_t, uint64_t> digest(const std::string& simd, const nb::bytes& content) {
  const Digest found = kernels_for(simd).digest(to_bytes(content));
  return {found.high, found.low};
}

uint64_t version_at(nb::handle path) {
  const std::string file = to_path(path);
  const ReleasedGil release;
  return version_of(file);
}

}  // namespace

void bind_cache(nb::module_& module) {
  module.def("digest", &digest);
  module.def("file_version", &file_version);
  module.def("version_at", &version_at);
  module.attr("UNREACHABLE") = kUnreadable;
  module.def("block_checksums", &block_checksums);
  module.def("read_checksummed", &read_checksummed_bytes);
  module.attr("CHECKSUM_BLOCK") = kChecksumBlock;
  nb::class_<IndexStore>(module, "IndexStore")
      .def("__init__",
           [](IndexStore* store, const std::string& simd, nb::handle stem, uint64_t samples,
              uint64_t budget) {
             new (store) IndexStore(kernels_for(simd), to_path(stem), samples, budget);
           })
      .def_prop_ro("problem", &IndexStore::problem);
  nb::class_<CacheStore>(module, "CacheStore")
      .def_static("open", &open_store, nb::rv_policy::take_ownership)
      .def("holds", &holds)
      .def("number_for", &CacheStore::number_for)
      .def("find", &find)
      .def("put", &put)
      .def("drop", &CacheStore::drop)
      .def("has_room", &CacheStore::has_room)
      .def_prop_ro("bytes", [](const CacheStore& store) { return store.header().used_bytes(); })
      .def_prop_ro("records", [](const CacheStore& store) { return store.header().records; })
      .def_prop_ro("problem", &CacheStore::problem);
}

}  // namespace stoker
