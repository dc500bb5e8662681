#include "engine/renderer.h"

namespace stoker {
namespace {

// What a file's index may take, so that the whole store stays under 4% of the JPEG bytes.
size_t index_allowance(size_t file_bytes) {
  const size_t share = file_bytes * 39 / 1000;
  return share - std::min(share, IndexStore::kOverhead);
}

}  // namespace

Renderer::Renderer(const Kernels& kernels, IndexStore* store, int64_t max_pixels)
    : kernels_(kernels),
      store_(store),
      max_pixels_(max_pixels),
      decoder_(kernels, clock_),
      runner_(kernels, clock_) {}

PlanRunner& Renderer::render_jpeg(Bytes file, const Plan& plan, SampleKey key) {
  clock_.enter(kTables);
  file_.header = jpeg::parse_header(file);
  const Size size = file_.header.size;
  if (int64_t{size.width} * size.height > max_pixels_)
    throw jpeg::Declined{"more pixels than Pillow's limit"};
  file_.tables.build(file_.header);
  find_or_build_index(file);
  clock_.enter(kResize);
  decoder_.open(file_, runner_.prepare(plan, key, size));
  runner_.run(decoder_);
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
