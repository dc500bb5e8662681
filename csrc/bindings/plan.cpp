#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "engine/renderer.h"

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
  Runner(const std::string& simd, IndexStore* store, int64_t max_pixels)
      : renderer_(kernels_for(simd), store, {max_pixels}) {}

  nb::list run(const Plan& plan, uint64_t seed, const Pixels& pixels) {
    return views(plan, [&]() -> PlanRunner& {
      return renderer_.render_pixels(to_view(pixels), plan, {seed, 0, 0});
    });
  }

  // None if the fast decoder declines the bytes.
  nb::object decode(const Plan& plan, uint64_t seed, const nb::bytes& encoded) {
    const Encoded file{to_bytes(encoded)};
    try {
      return views(
          plan, [&]() -> PlanRunner& { return renderer_.render_jpeg(file, plan, {seed, 0, 0}); });
    } catch (const jpeg::Declined&) {
      return nb::none();
    }
  }

  // Empty if the fast decoder declines the bytes.
  nb::bytes sealed_index(const nb::bytes& encoded) {
    const Bytes file = to_bytes(encoded);
    std::vector<uint8_t> sealed;
    try {
      const ReleasedGil release;
      sealed = renderer_.sealed_index(file);
    } catch (const jpeg::Declined&) {
    }
    return nb::bytes(sealed.data(), sealed.size());
  }

 private:
  template <class Render>
  static nb::list views(const Plan& plan, Render render) {
    PlanRunner& result = [&]() -> PlanRunner& {
      const ReleasedGil release;
      return render();
    }();
    nb::list images;
    for (size_t view = 0; view < plan.views.size(); ++view) {
      const OutputFormat& format = plan.views[view].output;
      std::unique_ptr<uint8_t[]> image(new uint8_t[format.image_bytes(result.size(view))]);
      result.write(view, format, image.get());
      images.append(stoker::to_python(std::move(image), result.size(view), format));
    }
    return images;
  }

  Renderer renderer_;
};

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("__init__", [](Plan* plan, nb::handle program) { new (plan) Plan(read_plan(program)); })
      .def_prop_ro("has_formula",
                   [](const Plan& plan) { return plan.views[0].output.formula.has_value(); })
      .def("draws", &draws);
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<std::string, IndexStore*, int64_t>(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::keep_alive<1, 3>())
      .def("run", &Runner::run)
      .def("decode", &Runner::decode)
      .def("sealed_index", &Runner::sealed_index);
}

}  // namespace stoker
