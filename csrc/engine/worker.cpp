#include "engine/worker.h"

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

bool Worker::render() {
  Batch& batch = *task().batch;
  try {
    if (const PixelView* pixels = batch.pixels(slot_)) {
      if (const PixelView* next = batch.pixels(slot_ + 1)) prefetch(*next);
      supply_pixels(*pixels);
      return true;
    }
    const std::optional<Encoded> encoded = batch.read(slot_, reader_);
    return encoded && supply_bytes(*encoded);
  } catch (const std::exception&) {
    return false;  // The caller tries again, and gets the error where it can name the sample.
  }
}

bool Worker::supply_bytes(const Encoded& encoded) {
  const Batch& batch = *task().batch;
  try {
    deliver(renderer_.render_jpeg(encoded, batch.plan(slot_), batch.key(slot_)));
    return true;
  } catch (const jpeg::Declined& declined) {
    declined_ = declined.reason;
    renderer_.clock().enter(kPython);
    return false;
  }
}

void Worker::supply_pixels(const PixelView& pixels) {
  const Batch& batch = *task().batch;
  deliver(renderer_.render_pixels(pixels, batch.plan(slot_), batch.key(slot_)));
}

void Worker::deliver(PlanRunner& result) {
  renderer_.clock().enter(kOutput);
  task().batch->write(slot_, result);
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
