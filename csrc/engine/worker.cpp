#include "engine/worker.h"

#include "engine/mapped_pixels.h"

namespace stoker {
namespace {

// A small image is over before the CPU has noticed that it is being read in order. It has to be
// inlined, since gcc drops a call to a function that only prefetches.
STOKER_INLINE void prefetch(const PixelView& image) {
  const ptrdiff_t plane = image.row_stride * image.size.height;
  for (int c = 0; c < (image.channel_stride >= plane ? kChannels : 1); ++c) {
    for (ptrdiff_t offset = 0; offset < std::min<ptrdiff_t>(plane, 4096); offset += kCacheLine)
      __builtin_prefetch(image.data + c * image.channel_stride + offset);
  }
}

}  // namespace

std::optional<Worker::Request> Worker::run(bool wait) {
  using std::chrono::steady_clock;
  const auto pause_at = steady_clock::now() + std::chrono::milliseconds(50);
  while (task_ || ((wait || steady_clock::now() < pause_at) && take_task(wait))) {
    declined_ = nullptr;
    kept_file_ = {};
    if (render()) continue;
    renderer_.clock().enter(kPython);
    return Request{task().ticket, slot_};
  }
  return std::nullopt;
}

bool Worker::take_task(bool wait) {
  if (!(task_ = queue_.take(wait))) return false;
  slot_ = task_->first;
  renderer_.clock().start(task_->count > 1 ? kAugment : kRead, task_->count == 1);
  return true;
}

std::optional<Encoded> Worker::read() {
  const auto start = std::chrono::steady_clock::now();
  const std::optional<Encoded> encoded = task().batch->read(slot_, reader_);
  if (encoded)
    cold_watch_.note_read(std::chrono::steady_clock::now() - start, encoded->file.size());
  if (cold_watch_.take_alarm()) queue_.raise_cold_alarm();
  return encoded;
}

void Worker::read_ahead() {
  for (Batch::Input& input : queue_.take_upcoming()) {
    if (!input.path.empty() && !keeper_.holds(input.mark))
      queue_.read_ahead().request(std::move(input.path), input.span);
  }
}

bool Worker::render() {
  Batch& batch = *task().batch;
  try {
    read_ahead();
    if (const std::optional<Kept> kept = batch.find(slot_, keeper_)) return render_kept(*kept);
    renderer_.counters().cache_misses += keeper_.has_missed();
    if (const PixelView* pixels = batch.pixels(slot_)) {
      if (batch.is_mapped(slot_)) return render_mapped(*pixels);
      if (const PixelView* next = batch.pixels(slot_ + 1)) prefetch(*next);
      render_pixels(*pixels);
      return true;
    }
    const std::optional<Encoded> encoded = read();
    return encoded && supply_bytes(*encoded);
  } catch (const std::exception&) {
    return false;  // The caller tries again, and gets the error where it can name the sample.
  }
}

bool Worker::render_kept(const Kept& kept) {
  ++renderer_.counters().cache_hits;
  if (kept.form == Kept::kFile) return supply_bytes({kept_file_ = kept.data, kept.sealed_index});
  if (kept.form == Kept::kCoefficients) {
    renderer_.open_packed(kept.data);
    return unless_declined([&] { deliver(render_opened(), {}); });
  }
  if (kept.form == Kept::kPixels) {
    render_pixels(kept.pixels());
  } else {
    renderer_.clock().enter(kCache);
    task().batch->write_views(slot_, kept);
    move_on();
  }
  return true;
}

bool Worker::render_mapped(const PixelView& pixels) {
  const std::optional<PixelView> copy = copy_mapped(pixels, mapped_copy_);
  if (copy) render_pixels(*copy);
  return copy.has_value();
}

bool Worker::supply_bytes(const Encoded& encoded) {
  return unless_declined([&] { render_jpeg(encoded); });
}

void Worker::render_jpeg(const Encoded& encoded) {
  const Size size = renderer_.open_jpeg(encoded, task().batch->input(slot_).upright);
  if (keeper_.wants_pixels(size, renderer_.opened_channels(), true)) {
    const Image whole = renderer_.decode_opened();
    renderer_.clock().enter(kCache);
    keeper_.keep_pixels(whole, renderer_.opened_channels());
    render_pixels(PixelView::of(whole));
  } else if (keeper_.wants(Kept::kCoefficients,
                           encoded.file.size() + encoded.sealed_index.size())) {
    const Bytes packed = renderer_.pack_opened();
    PlanRunner& result = render_opened();
    renderer_.clock().enter(kCache);
    keeper_.keep_coefficients(packed);
    deliver(result, encoded);
  } else {
    deliver(render_opened(), encoded);
  }
}

PlanRunner& Worker::render_opened() {
  return renderer_.render_opened(task().batch->plan(slot_), task().batch->key(slot_));
}

void Worker::supply_pixels(const PixelView& pixels, Bytes file) {
  const Batch& batch = *task().batch;
  if (keeper_.wants_pixels(pixels.size, kChannels, !file.empty())) {
    renderer_.clock().enter(kCache);
    keeper_.keep_pixels(renderer_.copy_of(pixels), kChannels);
  }
  deliver(renderer_.render_pixels(pixels, batch.plan(slot_), batch.key(slot_)), {file});
}

void Worker::render_pixels(const PixelView& pixels) {
  const Batch& batch = *task().batch;
  deliver(renderer_.render_pixels(pixels, batch.plan(slot_), batch.key(slot_)), {});
}

// Only now is the file known to be good, and so worth keeping.
void Worker::deliver(PlanRunner& result, const Encoded& encoded) {
  renderer_.clock().enter(kOutput);
  task().batch->write(slot_, result);
  if (keeper_.has_missed()) {
    renderer_.clock().enter(kCache);
    if (!encoded.file.empty()) keeper_.keep_file(encoded);
    task().batch->keep_views(slot_, keeper_);
  }
  move_on();
}

void Worker::skip() {
  task().batch->note_failure();
  move_on();
}

void Worker::move_on() {
  if (++slot_ < task().first + task().count) return;
  task().batch->finish_samples(task().count, kernels_, renderer_.clock());
  queue_.finish(task(), renderer_.take_counters());
  task_.reset();
}

}  // namespace stoker
