#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "plan/plan_runner.h"

namespace stoker {
namespace {

nb::object to_python(const Note& note);

struct NoteConverter {
  nb::object operator()(std::monostate) const { return nb::none(); }

  template <class T>
  nb::object operator()(const T& value) const {
    return nb::cast(value);
  }

  nb::object operator()(const Note::List& items) const {
    nb::list list;
    for (const Note& item : items) list.append(to_python(item));
    return list;
  }

  nb::object operator()(const Note::Fields& fields) const {
    nb::dict dict;
    for (const auto& [name, value] : fields) dict[name] = to_python(value);
    return dict;
  }

  nb::object operator()(const Note::Noise& noise) const {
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

nb::object to_python(const Note& note) { return std::visit(NoteConverter(), note.value); }

nb::list draws(const Plan& plan, uint64_t seed, uint64_t epoch, uint64_t start, int slot,
               int batch_size, std::pair<int, int> size) {
  Routes routes;
  Draws trace;
  draw_routes(plan, {seed, epoch, start + slot, slot, batch_size}, {size.second, size.first},
              routes, &trace);
  nb::list result;
  for (const auto& [name, fields] : trace)
    result.append(nb::make_tuple(name, NoteConverter()(fields)));
  return result;
}

// Runs plans on single images, on the caller's thread.
class Runner {
 public:
  explicit Runner(const std::string& simd) : runner_(kernels_for(simd), clock_) {}

  nb::list run(const Plan& plan, uint64_t seed, const Pixels& pixels) {
    {
      const ReleasedGil release;
      runner_.run(plan, {seed, 0, 0}, to_view(pixels));
    }
    nb::list images;
    for (size_t view = 0; view < plan.views.size(); ++view) {
      const OutputFormat& format = plan.views[view].output;
      std::unique_ptr<uint8_t[]> image(new uint8_t[format.image_bytes(runner_.size(view))]);
      runner_.write(view, format, image.get());
      images.append(stoker::to_python(std::move(image), runner_.size(view), format));
    }
    return images;
  }

 private:
  StageClock clock_;
  PlanRunner runner_;
};

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("__init__", [](Plan* plan, nb::handle program) { new (plan) Plan(read_plan(program)); })
      .def_prop_ro("has_formula",
                   [](const Plan& plan) { return plan.views[0].output.formula.has_value(); })
      .def("draws", &draws);
  nb::class_<Runner>(module, "Runner").def(nb::init<std::string>()).def("run", &Runner::run);
}

}  // namespace stoker
