#pragma once

#include "base/counters.h"
#include "pixels/image.h"
#include "pixels/taps.h"
#include "simd/kernels.h"

namespace stoker {

// Computes a window of a resized image. The input is streamed, so a large one is never held whole.
class Resizer {
 public:
  // An axis must change. Returns the part of the input that `window` of the output depends on.
  Box prepare(const Kernels& kernels, ResizeAxis across, ResizeAxis down, Filter filter,
              Resampling resampling, Box window);

  // Reads that part from `input`. The result lives until the next call.
  Image run(RowReader& input, StageClock& clock);

 private:
  Image read_and_resample_rows(RowReader& input, StageClock& clock);
  Image read_and_resample_columns(RowReader& input, StageClock& clock);
  Image resample_columns(Image from);
  Image resample_rows(Image from);

  const Kernels* kernels_ = nullptr;
  Filter filter_ = Filter::kBilinear;
  Resampling resampling_ = Resampling::kPillow13;
  ResizeAxis across_{}, down_{};
  Box window_;
  Size input_size_;
  Taps column_taps_;
  Taps row_taps_;
  Buffer<uint8_t> input_[2];
  Buffer<uint8_t> transposed_;
  Buffer<uint8_t> columns_resampled_;
  Buffer<uint8_t> rows_resampled_;
};

}  // namespace stoker
