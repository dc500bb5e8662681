// What follows from the draws apart from pixels: traces, geometry, erased patches and mixing. The
// matching of anchors is here too.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "boxes/matcher.h"
#include "engine/batch.h"
#include "plan/step_builder.h"

namespace stoker {
namespace {

template <class T>
using BoxArray = nb::ndarray<T, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using Matches = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const Corners> to_corners(const BoxArray<const float>& boxes) {
  return {reinterpret_cast<const Corners*>(boxes.data()), boxes.shape(0)};
}

nb::object traced_to_python(const TraceValue& traced);

struct TraceConverter {
  nb::object operator()(std::monostate) const { return nb::none(); }

  template <class T>
  nb::object operator()(const T& value) const {
    return nb::cast(value);
  }

  nb::object operator()(const TraceValue::List& items) const {
    nb::list list;
    for (const TraceValue& item : items) list.append(traced_to_python(item));
    return list;
  }

  nb::object operator()(const TraceValue::Fields& fields) const {
    nb::dict dict;
    for (const auto& [name, value] : fields) dict[name] = traced_to_python(value);
    return dict;
  }

  nb::object operator()(const TraceValue::Noise& noise) const {
    const auto [width, height] = noise.patch.box.size();
    Buffer<float> values;
    nb::list planes;
    for (int c = 0; c < noise.channels; ++c) {
      nb::list lines;
      for (int y = 0; y < height; ++y) {
        noise.patch.line_values(kernels_for("plain"), c, y, values.reserve(width));
        nb::list line;
        for (int x = 0; x < width; ++x) line.append(values.data()[x]);
        lines.append(line);
      }
      planes.append(lines);
    }
    return planes;
  }
};

nb::object traced_to_python(const TraceValue& traced) {
  return std::visit(TraceConverter(), traced.value);
}

nb::list traced_draws(const Plan& plan, uint64_t seed, uint64_t epoch, uint64_t start, int slot,
                      int batch_size, std::pair<int, int> size, const SampleBoxes* boxes) {
  DrawnPlan drawn;
  Trace trace;
  draw_plan(plan, {seed, epoch, start + slot, slot, batch_size, boxes}, {size.second, size.first},
            drawn, &trace);
  nb::list result;
  for (const auto& [name, fields] : trace)
    result.append(nb::make_tuple(name, TraceConverter()(fields)));
  return result;
}

nb::dict to_dict(const Move& move) {
  auto action = nb::cast<nb::dict>(TraceConverter()(move.details));
  action["kind"] = move.kind;
  action["op"] = move.op;
  action["input"] = nb::make_tuple(move.input.height, move.input.width);
  action["output"] = nb::make_tuple(move.output.height, move.output.width);
  return action;
}

// Makes the draws of some samples again, without their pixels. Each row of `samples` is a position,
// a slot, and the image's height and width.
class SampleDraws {
 public:
  using Samples = nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::device::cpu>;

  SampleDraws(const Plan& plan, uint64_t seed, uint64_t epoch, int batch_size,
              const Samples& samples)
      : plan_(plan) {
    for (size_t i = 0; i < samples.shape(0); ++i) {
      keys_.push_back({seed, epoch, uint64_t(samples(i, 0)), int(samples(i, 1)), batch_size});
      sizes_.push_back({int(samples(i, 3)), int(samples(i, 2))});
    }
  }

  // The draws with which a batch has rendered one of its slots.
  SampleDraws(const Batch& batch, size_t slot)
      : plan_(batch.plan(slot)), keys_{batch.key(slot)}, sizes_{batch.image_sizes()[slot]} {}

  nb::list geometry(size_t sample) const {
    const Size size = sizes_.at(sample);
    nb::list actions;
    for (const Move& move : draw_moves(plan_, keys_[sample], size)) actions.append(to_dict(move));
    return actions;
  }

  nb::tuple patches(const std::string& simd, size_t view) const {
    const OutputFormat& format = *plan_.views.at(view).output;
    std::vector<int64_t> places;
    std::vector<float> values;
    {
      const ReleasedGil release;
      DrawnPlan drawn;
      for (size_t i = 0; i < keys_.size(); ++i) {
        draw_plan(plan_, keys_[i], sizes_[i], drawn, nullptr);
        for (const Patch& patch : drawn.views[view].patches) {
          const auto [x, y] = patch.box;
          places.insert(places.end(), {int64_t(i), y.begin, x.begin, y.size(), x.size(),
                                       patch.noise.has_value()});
          append_patch(kernels_for(simd), patch, format, values);
        }
      }
    }
    return nb::make_tuple(to_array(std::move(places), 6), to_array(std::move(values)));
  }

 private:
  const Plan& plan_;
  std::vector<SampleKey> keys_;
  std::vector<Size> sizes_;
};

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

std::optional<std::tuple<int, int, int, int>> cut_box(const Mixing& mixing, size_t slot) {
  const std::optional<Box>& box = mixing.blends.at(slot).box;
  if (!box) return std::nullopt;
  return std::tuple(box->y.begin, box->x.begin, box->y.size(), box->x.size());
}

void apply_mixing(const Mixing& mixing, const std::string& simd, Memory images, nb::handle dtype,
                  int channels, bool channels_last) {
  const ItemType type = read_item_type(dtype);
  const ReleasedGil release;
  mix_batch(kernels_for(simd), mixing.blends, {channels, mixing.size, channels_last}, type,
            {images.data(), images.size()});
}

void match(const Matcher& matcher, const BoxArray<const float>& boxes, float high, float low,
           bool keeps_best, Matches to) {
  const ReleasedGil release;
  matcher.match(to_corners(boxes), {high, low, keeps_best}, {to.data(), to.size()});
}

}  // namespace

void bind_draws(nb::module_& module) {
  nb::borrow<nb::class_<Plan>>(nb::type<Plan>())
      .def("draws", &traced_draws, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
  nb::class_<SampleBoxes>(module, "SampleBoxes")
      .def("__init__",
           [](SampleBoxes* self, const BoxArray<const float>& boxes, bool clamped) {
             const std::span<const Corners> corners = to_corners(boxes);
             new (self) SampleBoxes{{corners.begin(), corners.end()}, clamped};
           })
      .def("__eq__", &SampleBoxes::operator==, nb::is_operator());
  nb::class_<SampleDraws>(module, "SampleDraws")
      .def(nb::init<const Plan&, uint64_t, uint64_t, int, const SampleDraws::Samples&>(),
           nb::keep_alive<1, 2>())
      .def(nb::init<const Batch&, size_t>(), nb::keep_alive<1, 2>())
      .def("geometry", &SampleDraws::geometry)
      .def("patches", &SampleDraws::patches);
  nb::class_<Mixing>(module, "Mixing")
      .def("__init__", &make_mixing)
      .def_prop_ro("partners",
                   [](const Mixing& mixing) { return of_each(mixing, &Blend::partner); })
      .def_prop_ro("shares", [](const Mixing& mixing) { return of_each(mixing, &Blend::share); })
      .def("box", &cut_box)
      .def("apply", &apply_mixing, nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(),
           nb::arg());
  nb::class_<Matcher>(module, "Matcher")
      .def("__init__",
           [](Matcher* matcher, const BoxArray<const float>& anchors) {
             new (matcher) Matcher(to_corners(anchors));
           })
      .def("__len__", &Matcher::size)
      .def("match", &match, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
}

}  // namespace stoker
