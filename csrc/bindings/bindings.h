#pragma once

#include <nanobind/nanobind.h>

// Bindings translate and hold no logic. stoker/_core.pyi describes the module.

namespace stoker {

namespace nb = nanobind;

void bind_plan(nb::module_& module);
void bind_engine(nb::module_& module);

}  // namespace stoker
