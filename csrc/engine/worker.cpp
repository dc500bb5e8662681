#include "engine/worker.h"

#include "engine/mapped_pixels.h"

namespace stoker {
namespace {

// A small image ends before the CPU has noticed that it is being read in order. This has to be
// inlined, since gcc drops a call to a function that only prefetches.
STOKER_INLINE void prefetch(const PixelView& image) {
  const ptrdiff_t plane = image.row_stride * image.size.height;
  for (int c = 0; c < (image.channel_stride >= plane ? image.channels : 1); ++c) {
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
    cached_file_ = {};
    if (field_number_ ? load_field() : load_sample()) continue;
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

// Returns false if the sample needs Python.
bool Worker::load_sample() {
  try {
    read_ahead();
    if (const auto entry = batch().look_up(slot_, renderer_)) return load_cached(*entry);
    if (const PixelView* pixels = batch().pixels(slot_)) return load_pixels(*pixels);
    const std::optional<Encoded> encoded = read();
    return encoded && supply({.encoded = *encoded});
  } catch (const std::exception&) {
    return false;  // The caller tries again, and gets the error where it can name the sample.
  }
}

bool Worker::load_cached(const CacheEntry& entry) {
  if (entry.form == CacheEntry::kFile) cached_file_ = entry.data;
  if (entry.form != CacheEntry::kViews) return supply(ImageSource::of(entry));
  renderer_.clock().enter(kCache);
  batch().write_views(slot_, entry);
  finish_image();
  return true;
}

bool Worker::load_pixels(const PixelView& pixels) {
  if (batch().input(slot_).mapped) {
    const std::optional<PixelView> copy = copy_mapped(pixels, mapped_copy_);
    return copy && supply({.pixels = *copy});
  }
  if (const PixelView* next = batch().pixels(slot_ + 1)) prefetch(*next);
  return supply({.pixels = pixels});
}

std::optional<Encoded> Worker::read() {
  const auto start = std::chrono::steady_clock::now();
  const std::optional<Encoded> encoded = batch().read(slot_, reader_);
  if (encoded)
    cold_watch_.note_read(std::chrono::steady_clock::now() - start, encoded->file.size());
  if (cold_watch_.take_alarm()) queue_.start_reading_ahead();
  return encoded;
}

void Worker::read_ahead() {
  for (Batch::Input& input : queue_.take_upcoming()) {
    if (!input.path.empty() && !cache().holds(input.cache_key))
      queue_.read_ahead().request(std::move(input.path), input.span);
  }
}

bool Worker::supply(ImageSource source) {
  source.upright = batch().input(slot_).upright;
  try {
    PlanRunner& result = renderer_.render(source, batch().plan(slot_), batch().key(slot_));
    renderer_.clock().enter(kOutput);
    batch().write(slot_, result, image_memory_);
    batch().set_orientation(slot_, renderer_.orientation());
  } catch (const Declined& declined) {
    declined_ = declined.reason;
    renderer_.clock().enter(kPython);
    return false;
  }
  if (cache().has_missed()) {
    renderer_.clock().enter(kCache);
    batch().store_views(slot_, cache());
  }
  finish_image();
  return true;
}

// Returns false if the field needs Python.
bool Worker::load_field() {
  Field& own = field();
  if (std::holds_alternative<Field::Shapes>(own.content)) {
    try {
      field_renderer_.paint_shapes(own);
    } catch (const std::exception&) {
      // The field is left undone, so the caller paints it and gets the error.
    }
    finish_field();
    return true;
  }
  try {
    if (own.path.empty()) return !own.file.empty() && supply_field(Encoded{own.file});
    renderer_.clock().enter(kRead);
    uint64_t version = 0;
    const std::optional<Encoded> encoded = reader_.read(own.path, own.span, version);
    own.version = version;
    return encoded && supply_field(*encoded);
  } catch (const std::exception&) {
    return false;
  }
}

bool Worker::supply_field(const Encoded& encoded) {
  try {
    field_renderer_.render_file(field(), encoded);
  } catch (const Declined& declined) {
    declined_ = declined.reason;
    renderer_.clock().enter(kPython);
    return false;
  }
  finish_field();
  return true;
}

void Worker::supply_field(const MaskView& labels) {
  field_renderer_.render_labels(field(), labels);
  finish_field();
}

void Worker::supply_field(const PixelView& pixels) {
  field_renderer_.render_image(field(), {.pixels = pixels});
  finish_field();
}

void Worker::finish_image() {
  if (batch().fields(slot_).empty()) return finish_sample();
  field_renderer_.start(batch().plan(slot_), batch().key(slot_), batch().image_sizes()[slot_],
                        batch().input(slot_).upright);
  field_number_ = 0;
}

void Worker::finish_field() {
  if (++*field_number_ == batch().fields(slot_).size()) finish_sample();
}

void Worker::skip() {
  batch().mark_failed();
  finish_sample();
}

void Worker::finish_sample() {
  field_number_.reset();
  if (++slot_ < task().first + task().count) return;
  batch().finish_samples(task().count, renderer_.kernels(), renderer_.clock());
  queue_.finish(task(), renderer_.take_counters());
  task_.reset();
}

}  // namespace stoker
