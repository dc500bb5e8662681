#pragma once

#include <utility>

#include "cache/index_store.h"
#include "engine/counters.h"
#include "jpeg/decoder.h"
#include "jpeg/scan_data.h"
#include "pixels/turner.h"
#include "plan/plan_runner.h"

namespace stoker {

struct Decoding {
  int64_t max_pixels;  // Larger images are declined, for Pillow to warn or refuse.
  bool exif_orientation = false;
};

// Takes one sample at a time from its bytes to its final pixels. It owns one thread's scratch
// memory, in which each result lives until the next call.
class Renderer {
 public:
  // `store` may be null.
  Renderer(const Kernels& kernels, IndexStore* store, Decoding decoding);
  Renderer(const Renderer&) = delete;

  // Throws jpeg::Declined for any bytes that the fast decoder does not take.
  PlanRunner& render_jpeg(Bytes file, const Plan& plan, SampleKey key);
  PlanRunner& render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key);

  StageClock& clock() { return clock_; }

  // Those of the sample just finished.
  Counters take_counters();

 private:
  void find_or_build_index(Bytes file);

  const Kernels& kernels_;
  IndexStore* store_;
  Decoding decoding_;
  StageClock clock_;
  Counters counters_;
  jpeg::IndexedFile file_;
  jpeg::ScanData scan_;
  jpeg::Decoder decoder_;
  Turner turner_;
  PlanRunner runner_;
};

}  // namespace stoker
