// Compiles every kernel against the vector layer included just before, and lists them.

namespace {

using namespace jpeg;

// clang-format off
#include "simd/transpose-inl.h"
#include "base/digest-inl.h"
#include "jpeg/symbols-inl.h"
#include "jpeg/walk-inl.h"
#include "jpeg/lockstep-inl.h"
#include "jpeg/idct-inl.h"
#include "jpeg/colour-inl.h"
#include "pixels/taps-inl.h"
#include "pixels/resample-inl.h"
#include "pixels/layout-inl.h"
#include "pixels/output-inl.h"
// clang-format on

}  // namespace

extern const Kernels kKernels{
    .name = kName,
    .strip_rows = kStripRows,
    .digest = digest,
    .walk_scan = walk_scan,
    .decode_segments = decode_segments,
    .inverse_dct = inverse_dct,
    .upsample_across = upsample_across,
    .upsample_down = upsample_down,
    .ycc_to_rgb = ycc_to_rgb,
    .compute_taps = compute_taps,
    .resample_rows = resample_rows,
    .resample_columns = resample_columns,
    .mirror = mirror,
    .split_channels = split_channels,
    .write_output = write_output,
};
