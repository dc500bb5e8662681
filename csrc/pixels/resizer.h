#pragma once

#include "base/stage_clock.h"
#include "pixels/image.h"
#include "pixels/taps.h"
#include "simd/kernels.h"

namespace stoker {

// One resize, as Pillow 13 does it, of which only a window of the result is made.
class Resizer {
 public:
  // Returns the part of the input that `window` of the output depends on.
  Box prepare(const Kernels& kernels, Size from, Size to, Filter filter, Box window);

  // Reads that part from `input`. The result lives until the next call.
  Image run(RowReader& input, StageClock& clock);

 private:
  Image read_whole(RowReader& input);
  Image read_and_resample_columns(RowReader& input, StageClock& clock);
  Image resample_columns(Image from);
  Image resample_rows(Image from, int line_step);

  const Kernels* kernels_ = nullptr;
  Size input_size_;
  Size output_size_;
  bool across_ = false;
  bool down_ = false;
  bool down_first_ = false;
  Taps column_taps_;
  Taps row_taps_;
  Buffer<uint8_t> input_;
  Buffer<uint8_t> transposed_;
  Buffer<uint8_t> columns_resampled_;
  Buffer<uint8_t> rows_resampled_;
};

}  // namespace stoker
