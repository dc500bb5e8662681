// Compiles every kernel against the vector layer included just before, and lists them.

namespace {

using namespace jpeg;

// clang-format off
#include "simd/numbers-inl.h"
#include "simd/transpose-inl.h"
#include "base/digest-inl.h"
#include "jpeg/unstuff-inl.h"
#include "jpeg/lockstep-inl.h"
#include "jpeg/progressive-inl.h"
#include "jpeg/unpack-inl.h"
#include "jpeg/idct-inl.h"
#include "jpeg/colour-inl.h"
#include "pixels/taps-inl.h"
#include "pixels/resample-inl.h"
#include "pixels/layout-inl.h"
#include "pixels/enhance-inl.h"
#include "pixels/hue-inl.h"
#include "pixels/blur-inl.h"
#include "pixels/warp_estimate-inl.h"
#include "pixels/warp-inl.h"
#include "pixels/warp_squares-inl.h"
#include "pixels/grid_sample-inl.h"
#include "pixels/output-inl.h"
#include "pixels/noise-inl.h"
// clang-format on

}  // namespace

extern const Kernels kKernels{
    .name = kName,
    .vector_bytes = kVectorBytes,
    .strip_rows = kStripRows,
    .digest = digest,
    .unstuff = unstuff,
    .step_streams = step_streams,
    .decode_scan_row = decode_scan_row,
    .unpack_blocks = unpack_blocks,
    .inverse_dct = inverse_dct,
    .upsample_across = upsample_across,
    .upsample_down = upsample_down,
    .ycc_to_rgb = ycc_to_rgb,
    .compute_taps = compute_taps,
    .resample_rows = resample_rows,
    .resample_columns = resample_columns,
    .mirror = mirror,
    .transpose_image = transpose_image,
    .crop_padded = crop_padded,
    .read_pixels = read_pixels,
    .map_levels = map_levels,
    .levels_used = levels_used,
    .sum_grey = sum_grey,
    .saturate = saturate,
    .sharpen = sharpen,
    .turn_hue = turn_hue,
    .box_blur = box_blur,
    .convolve = convolve,
    .warp_rows = warp_rows,
    .warp_squares = warp_squares,
    .warp_as_tensor = warp_as_tensor,
    .write_output = write_output,
    .normalize_floats = normalize_floats,
    .normal_noise = normal_noise,
    .mix_items = mix_items,
};
