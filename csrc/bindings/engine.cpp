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
using CacheKeys = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::device::cpu>;
using FileBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Parts = nb::ndarray<const int64_t, nb::shape<-1, 2>, nb::device::cpu>;
using Spans = nb::ndarray<const int64_t, nb::shape<-1, 6>, nb::device::cpu>;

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

  // This comes after `set_files`.
  void set_spans(const Indices& slots, const Spans& spans) {
    if (spans.shape(0) != slots.size())
      throw std::invalid_argument("expected a span for each slot");
    for (size_t i = 0; i < slots.size(); ++i) {
      all.at(slots(i)).span = {
          spans(i, 0), spans(i, 1), spans(i, 2), spans(i, 3), Span::Framing(spans(i, 4)),
          spans(i, 5)};
    }
  }

  // This comes after `set_files` too. The list keeps the arrays alive, and must not change.
  void set_encoded(const Indices& slots, const nb::list& files) {
    for (size_t i = 0; i < slots.size(); ++i) {
      const auto file = nb::cast<FileBytes>(files[i], /*convert=*/false);
      all.at(slots(i)).encoded = {file.data(), file.size()};
    }
  }

  void set_image_parts(const Indices& slots, const Parts& parts) {
    if (parts.shape(0) != slots.size())
      throw std::invalid_argument("expected a part for each slot");
    for (size_t i = 0; i < slots.size(); ++i)
      all.at(slots(i)).image_part = {size_t(parts(i, 0)), size_t(parts(i, 1))};
  }

  void set_pixels(const Plan& plan, const Indices& slots, const Pixels& images, const Indices& rows,
                  bool mapped) {
    if (images.ndim() != 4 || rows.size() != slots.size())
      throw std::invalid_argument("expected N x H x W x C pixels, and a row for each slot");
    const PixelView first = to_view(images);
    for (size_t i = 0; i < slots.size(); ++i) {
      if (size_t(rows(i)) >= images.shape(0)) throw std::out_of_range("no such image");
      Batch::Input& input = all.at(slots(i)) = {&plan, {}, {}, first};
      input.pixels.data += rows(i) * images.stride(0);
      input.mapped = mapped;
    }
  }

  // The rest come after all the inputs have been set.
  void set_boxes(size_t slot, const SampleBoxes& boxes) { all.at(slot).boxes = boxes; }

  void set_upright(const Indices& slots) {
    for (size_t i = 0; i < slots.size(); ++i) all.at(slots(i)).upright = true;
  }

  void set_cache_keys(const CacheKeys& keys) {
    for (size_t i = 0; i < keys.shape(0); ++i)
      all.at(i).cache_key = {keys(i, 0), uint64_t(keys(i, 1)), keys(i, 2) != 0};
  }

  void set_positions(const Indices& positions) {
    for (size_t i = 0; i < positions.size(); ++i) all.at(i).position = positions(i);
  }

  std::vector<Batch::Input> all;
};

void make_batch(Batch* batch, Inputs& inputs, const std::vector<Memory>& outputs, uint64_t seed,
                uint64_t epoch, uint64_t position, int slot, int batch_size) {
  new (batch)
      Batch({seed, epoch, position, slot, batch_size}, std::move(inputs.all), to_outputs(outputs));
}

nb::tuple take_image(Batch& batch, size_t slot, size_t view) {
  OwnedImage image = batch.take_image(slot, view);
  if (!image.data) throw std::invalid_argument("the slot holds no sample");
  return to_python(std::move(image), *batch.plan(slot).views.at(view).output);
}

nb::object image_sizes(const Batch& batch) {
  std::vector<int64_t> sides;
  for (const Size size : batch.image_sizes()) sides.insert(sides.end(), {size.height, size.width});
  return to_array(std::move(sides), 2);
}

nb::dict notes(const Batch& batch) {
  nb::dict by_slot;
  for (size_t slot = 0; slot < batch.size(); ++slot) {
    const std::string& note = batch.note(slot);
    if (!note.empty()) by_slot[nb::int_(slot)] = nb::bytes(note.data(), note.size());
  }
  return by_slot;
}

nb::tuple counts(const Batch& batch) {
  const Counters& all = batch.counters;
  return nb::make_tuple(all.index_hits, all.index_misses, all.cache_hits, all.cache_misses);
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
      .def("set_image_parts", &Inputs::set_image_parts)
      .def("set_encoded", &Inputs::set_encoded, nb::keep_alive<1, 3>())
      .def("set_boxes", &Inputs::set_boxes)
      .def("set_upright", &Inputs::set_upright)
      .def("set_cache_keys", &Inputs::set_cache_keys)
      .def("set_positions", &Inputs::set_positions)
      .def("set_pixels", &Inputs::set_pixels, nb::arg(), nb::arg(), nb::arg().noconvert(),
           nb::arg(), nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>());
  nb::class_<Batch>(module, "Batch")
      .def("__init__", &make_batch, nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::keep_alive<1, 2>())
      .def("mix_when_done",
           [](Batch& batch, const Mixing& mixing) {
             batch.mix_when_done(mixing.blends, mixing.size);
           })
      .def("take_image", &take_image)
      .def("is_stale", &Batch::is_stale, WithoutGil())
      .def("image_sizes", &image_sizes)
      .def("orientations", &Batch::orientations)
      .def("notes", &notes)
      .def_prop_ro("counts", &counts)
      .def_prop_ro("stage_seconds",
                   [](const Batch& batch) { return stage_seconds(batch.counters); });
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
      .def_prop_ro("first_unfinished", &WorkQueue::first_unfinished)
      .def("stop", &WorkQueue::stop);
}

void bind_worker(nb::module_& module) {
  nb::class_<Worker>(module, "Worker")
      .def(
          "__init__",
          [](Worker* worker, WorkQueue& queue, IndexStore* store, const std::string& simd,
             int64_t max_pixels, CacheStore* cache, int level, int64_t max_record_bytes) {
            new (worker) Worker(queue, kernels_for(simd), store, max_pixels,
                                Reader(max_record_bytes), {cache, CacheEntry::Form(level)});
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 6>())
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
             return worker.supply({.encoded = {bytes}});
           })
      .def("supply_pixels",
           [](Worker& worker, const Pixels& pixels, const nb::bytes& file) {
             const ImageSource source{.encoded = {to_bytes(file)}, .pixels = to_view(pixels)};
             const ReleasedGil release;
             worker.supply(source);
           })
      .def(
          "set_note",
          [](Worker& worker, const std::optional<nb::bytes>& note) {
            note ? worker.cache().set_note(to_bytes(*note)) : worker.cache().cancel();
          },
          nb::arg().none())
      .def_prop_ro("has_missed", [](Worker& worker) { return worker.cache().has_missed(); })
      .def_prop_ro("cached_file",
                   [](const Worker& worker) {
                     return nb::bytes(worker.cached_file().data(), worker.cached_file().size());
                   })
      .def("skip", &Worker::skip)
      .def_prop_ro("declined",
                   [](const Worker& worker) { return worker.declined() ? worker.declined() : ""; });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_batch(module);
  bind_queue(module);
  bind_worker(module);
}

}  // namespace stoker
