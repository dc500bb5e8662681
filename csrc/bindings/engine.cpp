#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "bindings/released_gil.h"
#include "engine/worker.h"

namespace stoker {
namespace {

using WithoutGil = nb::call_guard<ReleasedGil>;
using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Spans = nb::ndarray<const int64_t, nb::shape<-1, 6>, nb::device::cpu>;

// os.fsencode, without a call in Python for every sample.
std::string to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (!PyUnicode_FSConverter(path.ptr(), &encoded)) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

Batch::Outputs to_outputs(const std::vector<Memory>& outputs) {
  Batch::Outputs spans;
  for (const Memory& output : outputs) spans.emplace_back(output.data(), output.size());
  return spans;
}

// Gathers a batch's inputs, one source at a time.
struct Inputs {
  explicit Inputs(size_t count) : all(count) {}

  void set_files(const Plan& plan, const Indices& slots, const nb::list& paths) {
    for (size_t i = 0; i < slots.size(); ++i) all.at(slots(i)) = {&plan, to_path(paths[i])};
  }

  // After `set_files`.
  void set_spans(const Indices& slots, const Spans& spans) {
    if (spans.shape(0) != slots.size())
      throw std::invalid_argument("expected a span for each slot");
    for (size_t i = 0; i < slots.size(); ++i) {
      all.at(slots(i)).span = {
          spans(i, 0), spans(i, 1), spans(i, 2), spans(i, 3), Span::Framing(spans(i, 4)),
          spans(i, 5)};
    }
  }

  void set_pixels(const Plan& plan, const Indices& slots, const Pixels& images,
                  const Indices& rows) {
    if (images.ndim() != 4 || rows.size() != slots.size())
      throw std::invalid_argument("expected N x H x W x C pixels, and a row for each slot");
    const PixelView first = to_view(images);
    for (size_t i = 0; i < slots.size(); ++i) {
      if (size_t(rows(i)) >= images.shape(0)) throw std::out_of_range("no such image");
      Batch::Input& input = all.at(slots(i)) = {&plan, {}, {}, first};
      input.pixels.data += rows(i) * images.stride(0);
    }
  }

  std::vector<Batch::Input> all;
};

void make_batch(Batch* batch, Inputs& inputs, const std::vector<Memory>& outputs, uint64_t seed,
                uint64_t epoch, uint64_t position, int slot, int batch_size) {
  new (batch)
      Batch({seed, epoch, position, slot, batch_size}, std::move(inputs.all), to_outputs(outputs));
}

nb::tuple take_loose(Batch& batch, size_t slot, size_t view) {
  Batch::Loose loose = batch.take_loose(slot, view);
  if (!loose.data) throw std::invalid_argument("the slot holds no sample");
  return to_python(std::move(loose.data), loose.size, batch.plan(slot).views.at(view).output);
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
  nb::class_<Inputs>(module, "Inputs")
      .def(nb::init<size_t>())
      .def("set_files", &Inputs::set_files, nb::keep_alive<1, 2>())
      .def("set_spans", &Inputs::set_spans)
      .def("set_pixels", &Inputs::set_pixels, nb::arg(), nb::arg(), nb::arg().noconvert(),
           nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>());
  nb::class_<Batch>(module, "Batch")
      .def("__init__", &make_batch, nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::keep_alive<1, 2>())
      .def("mix_when_done",
           [](Batch& batch, const Mixing& mixing) {
             batch.mix_when_done(mixing.blends, mixing.size);
           })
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
          [](Worker* worker, WorkQueue& queue, IndexStore* store, const std::string& simd,
             int64_t max_pixels, bool exif_orientation) {
            new (worker) Worker(queue, kernels_for(simd), store, {max_pixels, exif_orientation});
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 3>())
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
             const Bytes bytes = to_bytes(encoded);
             const ReleasedGil release;
             return worker.supply_bytes({bytes});
           })
      .def(
          "supply_pixels",
          [](Worker& worker, const Pixels& pixels) { worker.supply_pixels(to_view(pixels)); },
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
