#pragma once

#include <utility>

#include "cache/index_store.h"
#include "engine/counters.h"
#include "engine/reader.h"
#include "jpeg/decoder.h"
#include "jpeg/packed_bands.h"
#include "jpeg/packer.h"
#include "jpeg/progressive_bands.h"
#include "jpeg/sequential_bands.h"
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
  PlanRunner& render_jpeg(const Encoded& encoded, const Plan& plan, SampleKey key) {
    open_jpeg(encoded);
    return render_opened(plan, key);
  }
  PlanRunner& render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key);

  // The same in two steps, of which the second may be to decode all of it. Each can throw.
  Size open_jpeg(const Encoded& encoded, bool upright = false);
  void open_packed(Bytes coefficients);
  int opened_channels() const { return bands_->header().component_count; }
  PlanRunner& render_opened(const Plan& plan, SampleKey key);
  Image decode_opened();
  // Its coefficients, for `open_packed`. They are what is open afterwards.
  Bytes pack_opened();

  Image copy_of(const PixelView& pixels);

  // What a container may keep beside the file; empty if that is too small to afford an index.
  // Throws as render_jpeg does.
  std::vector<uint8_t> sealed_index(Bytes file);

  StageClock& clock() { return clock_; }
  Counters& counters() { return counters_; }

  // Those of the sample just finished.
  Counters take_counters();

 private:
  Size upright_size() const { return Turn::of(orientation_).upright(bands_->header().size); }
  RowReader& rows_of(Box upright_window);
  jpeg::IndexedBands& read_headers(Bytes file);
  bool lay_out_index(Bytes file);
  void find_or_build_index(const Encoded& encoded, jpeg::IndexedBands& bands);
  bool take_index(Digest jpeg, Bytes sealed);

  const Kernels& kernels_;
  IndexStore* store_;
  Decoding decoding_;
  StageClock clock_;
  Counters counters_;
  jpeg::Header header_;
  jpeg::SeekIndex index_;
  jpeg::SequentialBands sequential_;
  jpeg::ProgressiveBands progressive_;
  jpeg::PackedBands packed_;
  jpeg::Bands* bands_ = nullptr;  // those that are open
  jpeg::Packer packer_;
  jpeg::Decoder decoder_;
  int orientation_ = 1;
  Turner turner_;
  Buffer<uint8_t> whole_;
  PlanRunner runner_;
};

}  // namespace stoker
