#pragma once

#include <nanobind/nanobind.h>

#include "draws/mixing.h"

namespace stoker {

namespace nb = nanobind;

// The draws for mixing one batch.
struct Mixing {
  std::vector<Blend> blends;
  Size size;
};

// From the frozen values in stoker/native.
Plan read_plan(nb::handle program);
Mix read_mix(nb::handle mix);
ItemType read_item_type(nb::handle dtype);

void bind_plan(nb::module_& module);
void bind_mixing(nb::module_& module);
void bind_targets(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_engine(nb::module_& module);

}  // namespace stoker
