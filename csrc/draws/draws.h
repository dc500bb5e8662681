#pragma once

#include "boxes/moves.h"
#include "draws/notes.h"
#include "plan/steps.h"

namespace stoker {

// Identifies a sample's draws. Nothing else goes into them but the size of the image.
struct SampleKey {
  uint64_t seed;
  uint64_t epoch;
  uint64_t position;  // in the epoch's order
  // Its place in the batch, which matters only to erasing that spares the first split.
  int slot = 0;
  int batch_size = 1;
};

// The one implementation of the random draws, for pixels and for traces alike. `trace` may be null.
// Throws std::invalid_argument if an op does not fit the image.
void draw_routes(const Plan& plan, SampleKey key, Size image, Routes& routes, Draws* trace);

// What the same draws do to coordinates, for a plan of one view.
Moves draw_moves(const Plan& plan, SampleKey key, Size image);

}  // namespace stoker
