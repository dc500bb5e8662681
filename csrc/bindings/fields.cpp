// Masks and second images: what a batch is told of them, and what becomes of them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "engine/worker.h"

namespace stoker {
namespace {

using HeightWidth = std::pair<int, int>;
using MaskArray = nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using SpanColumns = nb::ndarray<const int64_t, nb::shape<6>, nb::device::cpu>;

LabelType read_label_type(const std::string& name) {
  const auto names = enum_names(LabelType{});
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw std::invalid_argument("no mask can be of " + name);
  return LabelType(found - names.begin());
}

MaskView to_mask_view(const MaskArray& masks, const std::string& type_name) {
  const LabelType type = read_label_type(type_name);
  if (masks.itemsize() != label_bytes(type) || std::max(masks.shape(1), masks.shape(2)) >= kMaxSide)
    throw std::invalid_argument("expected masks of " + type_name);
  const Size size{int(masks.shape(2)), int(masks.shape(1))};
  const ptrdiff_t row_stride = size.width * label_bytes(type);
  const auto* const data = static_cast<const uint8_t*>(masks.data());
  return {data, type, Box::whole(size), row_stride, masks.shape(0), row_stride * size.height};
}

// Returns (bytes, height, width, type of label), or None. The bytes are None if they are in place.
nb::object field_to_python(const Field& field) {
  if (!field.is_done) return nb::none();
  nb::object bytes = nb::none();
  if (field.own_memory) {
    using Owned = std::shared_ptr<uint8_t[]>;
    auto* const owned = new Owned(field.own_memory);
    const nb::capsule owner(owned, [](void* held) noexcept { delete static_cast<Owned*>(held); });
    bytes = nb::cast(nb::ndarray<nb::numpy, uint8_t>(owned->get(), {field.bytes}, owner));
  }
  return nb::make_tuple(bytes, field.size.height, field.size.width, name_of(field.type));
}

void set_place(Field& field, const Memory& place) { field.place = {place.data(), place.size()}; }

template <class T>
std::vector<T> list_of(nb::handle items, const char* problem) {
  std::vector<T> values;
  if (!nb::try_cast(items, values)) throw std::invalid_argument(problem);
  return values;
}

void add_runs(ShapePacker& packer, nb::handle runs, HeightWidth size) {
  if (!nb::isinstance<nb::dict>(runs) || !nb::borrow<nb::dict>(runs).contains("counts") ||
      !nb::borrow<nb::dict>(runs).contains("size"))
    throw std::invalid_argument("expected polygons, or run lengths with 'size' and 'counts'");
  const nb::object own = runs["size"], counts = runs["counts"];
  const auto sides = list_of<double>(own, "its size is no list of numbers");
  if (sides != std::vector<double>{double(size.first), double(size.second)}) {
    const nb::str problem("its size is {}, and its image's [{}, {}]");
    throw std::invalid_argument(problem.format(own, size.first, size.second).c_str());
  }
  if (nb::isinstance<nb::str>(counts)) return packer.add_runs(nb::cast<std::string>(counts));
  if (nb::isinstance<nb::bytes>(counts))
    return packer.add_runs(nb::borrow<nb::bytes>(counts).c_str());
  // Some tools write whole numbers as floats.
  constexpr const char* kNotWhole = "its run lengths are no list of whole numbers";
  std::vector<int64_t> lengths;
  for (const double length : list_of<double>(counts, kNotWhole)) {
    if (!(std::abs(length) < 0x1p53) || length != std::trunc(length))
      throw std::invalid_argument(kNotWhole);
    lengths.push_back(int64_t(length));
  }
  packer.add_runs(lengths);
}

nb::bytes pack_shape(nb::handle segmentation, HeightWidth size) {
  ShapePacker packer({size.second, size.first});
  if (!nb::isinstance<nb::list>(segmentation)) {
    add_runs(packer, segmentation, size);
  } else {
    for (const nb::handle part : segmentation) {
      nb::isinstance<nb::dict>(part)
          ? add_runs(packer, part, size)
          : packer.add_polygon(list_of<double>(part, "a polygon is no list of numbers"));
    }
  }
  return nb::bytes(packer.words().data(), packer.words().size() * sizeof(int32_t));
}

std::vector<int32_t> to_words(const nb::bytes& packed) {
  std::vector<int32_t> words(packed.size() / sizeof(int32_t));
  std::copy_n(packed.c_str(), words.size() * sizeof(int32_t),
              reinterpret_cast<char*>(words.data()));
  return words;
}

void paint_shapes(const nb::bytes& packed,
                  nb::ndarray<uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu> masks) {
  const std::vector<int32_t> words = to_words(packed);
  const ReleasedGil release;
  PixelMap map;
  map.build({}, {}, {int(masks.shape(2)), int(masks.shape(1))});
  ShapePainter().paint(kernels_for("plain"), words, masks.shape(0), map, LabelType::kUint8,
                       masks.data());
}

// Moves fields that are in memory, on the caller's thread, with the draws of a finished batch.
class FieldMover {
 public:
  explicit FieldMover(const std::string& simd)
      : renderer_(kernels_for(simd), nullptr, 0), fields_(renderer_, memory_) {}

  nb::object masks(const Batch& batch, size_t slot, const MaskPlan& plan, const MaskArray& masks,
                   const std::string& type) {
    const MaskView view = to_mask_view(masks, type);
    Field field(Field::Masks{&plan, nullptr});
    {
      const ReleasedGil release;
      fields_.start(batch.plan(slot), batch.key(slot), batch.image_sizes()[slot], false);
      fields_.render_labels(field, view);
    }
    return field_to_python(field);
  }

  // An image of another size follows if a resize gives it the first one's before any crop or warp.
  nb::object image(const Batch& batch, size_t slot, const Plan& plan, const Pixels& pixels) {
    const PixelView view = to_view(pixels);
    const Plan& first = batch.plan(slot);
    const auto sizes_cut_from = [&](Size image) {
      std::vector<Size> sizes;
      for (const Move& move : draw_moves(first, batch.key(slot), image)) {
        const std::string_view kind = move.kind;
        if (kind != "resize" && kind != "flip") sizes.push_back(move.input);
      }
      return sizes;
    };
    Field field(Field::Image{&plan});
    if (const Size size = batch.image_sizes()[slot];
        view.size == size || sizes_cut_from(view.size) == sizes_cut_from(size)) {
      const ReleasedGil release;
      fields_.start(first, batch.key(slot), view.size, false);
      fields_.render_image(field, {.pixels = view});
    }
    return field_to_python(field);
  }

 private:
  Renderer renderer_;
  BlockPool memory_;
  FieldRenderer fields_;
};

void bind_mask_settings(nb::module_& module) {
  nb::class_<MaskPlan>(module, "MaskPlan")
      .def(
          "__init__",
          [](MaskPlan* plan, const std::vector<std::pair<double, bool>>& rules,
             const std::optional<std::string>& type) {
            MaskPlan made{{}, type ? std::optional(read_label_type(*type)) : std::nullopt};
            for (const auto& [fill, is_exact] : rules) made.rules.push_back({fill, is_exact});
            new (plan) MaskPlan(std::move(made));
          },
          nb::arg(), nb::arg().none());
  nb::class_<LabelTable>(module, "LabelTable")
      .def(nb::init<>())
      .def(nb::init<std::vector<int32_t>, std::vector<int32_t>, bool, std::optional<int32_t>, bool,
                    bool>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

void bind_fields_of_batches(nb::module_& module) {
  nb::class_<Field>(module, "Field")
      .def("set_path", [](Field& field, nb::handle path) { field.path = to_path(path); })
      .def("set_span",
           [](Field& field, const SpanColumns& span) {
             field.span = {span(0), span(1), span(2), span(3), Span::Framing(span(4)), span(5)};
           })
      .def("set_bytes", [](Field& field, const nb::bytes& file) { field.file = to_bytes(file); })
      .def("set_place", &set_place, nb::arg().noconvert())
      .def("result", &field_to_python);
  constexpr auto kPart = nb::rv_policy::reference_internal;
  nb::borrow<nb::class_<Batch>>(nb::type<Batch>())
      .def(
          "add_mask_file",
          [](Batch& batch, size_t slot, const MaskPlan& plan, const LabelTable& labels) -> Field& {
            return batch.add_field(slot, Field::Masks{&plan, &labels});
          },
          kPart)
      .def(
          "add_shapes",
          [](Batch& batch, size_t slot, const MaskPlan& plan, const nb::bytes& packed, size_t count,
             HeightWidth size) -> Field& {
            return batch.add_field(
                slot, Field::Shapes{&plan, to_words(packed), count, {size.second, size.first}});
          },
          kPart)
      .def(
          "add_image_file",
          [](Batch& batch, size_t slot, const Plan& plan) -> Field& {
            return batch.add_field(slot, Field::Image{&plan});
          },
          kPart);
  nb::borrow<nb::class_<Worker>>(nb::type<Worker>())
      .def_prop_ro("field", &Worker::field_number)
      .def("supply_field_bytes",
           [](Worker& worker, const nb::bytes& file) {
             const Encoded encoded{to_bytes(file)};
             const ReleasedGil release;
             return worker.supply_field(encoded);
           })
      .def("supply_field_labels",
           [](Worker& worker, const MaskArray& labels, const std::string& type) {
             const MaskView view = to_mask_view(labels, type);
             const ReleasedGil release;
             worker.supply_field(view);
           })
      .def("supply_field_pixels", [](Worker& worker, const Pixels& pixels) {
        const PixelView view = to_view(pixels);
        const ReleasedGil release;
        worker.supply_field(view);
      });
}

}  // namespace

void bind_fields(nb::module_& module) {
  bind_mask_settings(module);
  bind_fields_of_batches(module);
  module.def("pack_shape", &pack_shape, nb::arg().none(), nb::arg());
  module.def("paint_shapes", &paint_shapes, nb::arg(), nb::arg().noconvert());
  nb::class_<FieldMover>(module, "FieldMover")
      .def(nb::init<const std::string&>())
      .def("masks", &FieldMover::masks)
      .def("image", &FieldMover::image);
}

}  // namespace stoker
