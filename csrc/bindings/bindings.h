#pragma once

#include <nanobind/nanobind.h>

#include "plan/mixing.h"

namespace stoker {

namespace nb = nanobind;

// The draws for mixing one batch.
struct Mixing {
  std::vector<Blend> blends;
  Size size;
};

// These read the Python classes that bind_ops has made.
Ops read_ops(nb::handle ops);
Mix read_mix(nb::handle mix);

ItemType read_item_type(nb::handle dtype);

void bind_ops(nb::module_& module);
void bind_rendering(nb::module_& module);
void bind_draws(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_fields(nb::module_& module);

}  // namespace stoker
