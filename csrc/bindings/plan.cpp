#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "plan/steps.h"

namespace stoker {
namespace {

using HeightWidth = std::pair<int, int>;
using Bounds = std::pair<double, double>;

Size to_size(HeightWidth size) { return {size.second, size.first}; }

void set_table(Plan& plan, const nb::bytes& table, PerChannel mean, PerChannel deviation) {
  plan.output.set_table({static_cast<const uint8_t*>(table.data()), table.size()}, mean, deviation);
}

// For each op, the box that it cropped (top, left, height, width) and whether it flipped.
auto draws(const Plan& plan, uint64_t seed, uint64_t epoch, uint64_t position, HeightWidth size) {
  std::vector<Step> steps;
  draw_steps(plan.ops, {seed, epoch, position}, to_size(size), steps);
  std::vector<std::pair<std::tuple<int, int, int, int>, bool>> result(plan.ops.size());
  for (const Step& step : steps) {
    if (const auto* crop = std::get_if<steps::Crop>(&step.action)) {
      const auto& [x, y] = crop->box;
      result[step.op].first = {y.begin, x.begin, y.size(), x.size()};
    }
    result[step.op].second |= std::holds_alternative<steps::Flip>(step.action);
  }
  return result;
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::enum_<Filter>(module, "Filter")
      .value("bilinear", Filter::kBilinear)
      .value("bicubic", Filter::kBicubic);

  nb::class_<Plan>(module, "Plan")
      .def(nb::init<>())
      .def("add_random_resized_crop",
           [](Plan& plan, HeightWidth size, Bounds scale, Bounds ratio, Filter filter) {
             plan.ops.push_back(ops::RandomResizedCrop{to_size(size), scale.first, scale.second,
                                                       ratio.first, ratio.second, filter});
           })
      .def("add_resize",
           [](Plan& plan, HeightWidth size, Filter filter) {
             plan.ops.push_back(ops::Resize{to_size(size), filter});
           })
      .def(
          "add_resize_shorter_side",
          [](Plan& plan, std::optional<int> side, std::optional<int> max_side, Filter filter) {
            plan.ops.push_back(ops::ResizeShorterSide{side, max_side, filter});
          },
          nb::arg().none(), nb::arg().none(), nb::arg())
      .def("add_center_crop",
           [](Plan& plan, HeightWidth size) { plan.ops.push_back(ops::CenterCrop{to_size(size)}); })
      .def("add_random_flip",
           [](Plan& plan, bool horizontal, double probability) {
             plan.ops.push_back(ops::RandomFlip{horizontal, probability});
           })
      .def("set_channels_last", [](Plan& plan, bool last) { plan.output.channels_last = last; })
      .def("set_table", &set_table)
      .def_prop_ro("has_formula", [](const Plan& plan) { return plan.output.formula.has_value(); })
      .def("draws", &draws);
}

}  // namespace stoker
