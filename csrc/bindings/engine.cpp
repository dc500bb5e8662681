#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include "bindings/bindings.h"
#include "bindings/released_gil.h"
#include "engine/worker.h"

namespace stoker {
namespace {

using WithoutGil = nb::call_guard<ReleasedGil>;
using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pixels =
    nb::ndarray<const uint8_t, nb::shape<-1, -1, kChannels>, nb::c_contig, nb::device::cpu>;

// os.fsencode, without a call in Python for every sample.
std::string to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (!PyUnicode_FSConverter(path.ptr(), &encoded)) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

void make_batch(Batch* batch, const Plan& plan, uint64_t seed, uint64_t epoch, uint64_t position,
                const nb::list& paths, Memory output) {
  std::vector<std::string> copies;
  copies.reserve(paths.size());
  for (nb::handle path : paths) copies.push_back(to_path(path));
  new (batch)
      Batch(plan, {seed, epoch, position}, std::move(copies), {output.data(), output.size()});
}

auto take_loose(Batch& batch, size_t slot) {
  Batch::Loose loose = batch.take_loose(slot);
  if (!loose.data) throw std::invalid_argument("the slot holds no sample");
  uint8_t* const data = loose.data.release();
  const nb::capsule owner(data,
                          [](void* memory) noexcept { delete[] static_cast<uint8_t*>(memory); });
  const size_t bytes = batch.plan().output.image_bytes(loose.size);
  return std::pair(nb::ndarray<nb::numpy, uint8_t>(data, {bytes}, owner),
                   std::pair(loose.size.height, loose.size.width));
}

nb::dict stage_seconds(const Batch& batch) {
  nb::dict seconds;
  for (int stage = 0; stage < kStages; ++stage)
    seconds[kStageNames[stage]] = batch.counters.nanoseconds[stage] / 1e9;
  return seconds;
}

// After a fork the child's copy has waiters that will never leave, and destroying it would hang.
std::shared_ptr<WorkQueue> make_queue() {
  return {new WorkQueue, [owner = getpid()](WorkQueue* queue) {
            if (getpid() == owner) delete queue;
          }};
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def("__init__", &make_batch, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().noconvert())
      .def("take_loose", &take_loose)
      .def("is_stale", &Batch::is_stale, WithoutGil())
      .def_prop_ro("index_hits", [](const Batch& batch) { return batch.counters.index_hits; })
      .def_prop_ro("index_misses", [](const Batch& batch) { return batch.counters.index_misses; })
      .def_prop_ro("stage_seconds", &stage_seconds);
}

void bind_queue(nb::module_& module) {
  nb::class_<WorkQueue>(module, "WorkQueue")
      .def(nb::new_(&make_queue))
      .def("submit", &WorkQueue::submit)
      .def(
          "wait_for",
          [](WorkQueue& queue, uint64_t ticket, double seconds) {
            return queue.wait_for(ticket, std::chrono::duration<double>(seconds));
          },
          WithoutGil())
      .def("stop", &WorkQueue::stop);
}

void bind_store(nb::module_& module) {
  nb::class_<IndexStore>(module, "IndexStore")
      .def("__init__",
           [](IndexStore* store, const std::string& simd, nb::handle stem, uint64_t samples,
              uint64_t budget) {
             new (store) IndexStore(kernels_for(simd), to_path(stem), samples, budget);
           })
      .def_prop_ro("problem", &IndexStore::problem);
}

void bind_worker(nb::module_& module) {
  nb::class_<Worker>(module, "Worker")
      .def(
          "__init__",
          [](Worker* worker, WorkQueue& queue, IndexStore& store, const std::string& simd,
             int64_t max_pixels) {
            new (worker) Worker(queue, kernels_for(simd), &store, max_pixels);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def(
          "run",
          [](Worker& worker, bool wait) -> std::optional<std::pair<uint64_t, size_t>> {
            const auto request = worker.run(wait);
            if (!request) return std::nullopt;
            return std::pair(request->ticket, request->slot);
          },
          WithoutGil())
      .def("supply_bytes",
           [](Worker& worker, const nb::bytes& encoded) {
             const Bytes bytes(static_cast<const uint8_t*>(encoded.data()), encoded.size());
             const ReleasedGil release;
             return worker.supply_bytes(bytes);
           })
      .def(
          "supply_pixels",
          [](Worker& worker, const Pixels& pixels) {
            worker.supply_pixels(pixels.data(), {int(pixels.shape(1)), int(pixels.shape(0))});
          },
          WithoutGil())
      .def("skip", &Worker::skip)
      .def_prop_ro("declined",
                   [](const Worker& worker) { return worker.declined() ? worker.declined() : ""; });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_batch(module);
  bind_queue(module);
  bind_store(module);
  bind_worker(module);
}

}  // namespace stoker
