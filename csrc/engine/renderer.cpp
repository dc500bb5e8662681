#include "engine/renderer.h"

namespace stoker {
namespace {

// What a file's index may take, so that the whole store stays under 4% of the JPEG bytes.
size_t index_allowance(size_t file_bytes) {
  const size_t share = file_bytes * 39 / 1000;
  return share - std::min(share, IndexStore::kOverhead);
}

}  // namespace

Renderer::Renderer(const Kernels& kernels, IndexStore* store, Decoding decoding)
    : kernels_(kernels),
      store_(store),
      decoding_(decoding),
      decoder_(kernels, clock_),
      turner_(kernels),
      runner_(kernels, clock_) {}

PlanRunner& Renderer::render_jpeg(Bytes file, const Plan& plan, SampleKey key) {
  clock_.enter(kTables);
  file_.header = jpeg::parse_header(file);
  const Size size = file_.header.size;
  if (int64_t{size.width} * size.height > decoding_.max_pixels)
    throw jpeg::Declined{"more pixels than Pillow's limit"};
  const int orientation = decoding_.exif_orientation ? file_.header.metadata.orientation() : 1;
  file_.tables.build(file_.header);
  find_or_build_index(file);
  clock_.enter(kResize);
  const Turn turn = Turn::of(orientation);
  const Size upright = turn.upright(size);
  const Box window = turn.stored(runner_.prepare(plan, key, upright), upright);
  decoder_.open(file_, window);
  if (orientation == 1) {
    runner_.run(decoder_);
  } else {
    turner_.open(decoder_, window.size(), turn);
    runner_.run(turner_);
  }
  return runner_;
}

PlanRunner& Renderer::render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key) {
  clock_.enter(kResize);
  runner_.run(plan, key, pixels);
  return runner_;
}

void Renderer::find_or_build_index(Bytes file) {
  clock_.enter(kLookUp);
  jpeg::SeekIndex& index = file_.index;
  const size_t allowance = index_allowance(file.size());
  index.lay_out(file_.header, allowance);
  // A file too small to afford an index is also quick to walk.
  const bool stored = store_ && index.bytes().size() <= allowance;
  const Digest digest = stored ? kernels_.digest(file) : Digest{};
  if (stored && store_->load(digest, index.bytes())) {
    ++counters_.index_hits;
    return;
  }
  clock_.enter(kIndex);
  index.build(file_.header, file_.tables, kernels_, scan_);
  ++counters_.index_misses;
  if (stored) store_->save(digest, index.bytes());
}

Counters Renderer::take_counters() {
  counters_.nanoseconds = clock_.take();
  return std::exchange(counters_, {});
}

}  // namespace stoker
