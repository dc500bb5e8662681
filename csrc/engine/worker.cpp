#include "engine/worker.h"

namespace stoker {

std::optional<Worker::Request> Worker::run(bool wait) {
  using std::chrono::steady_clock;
  const auto pause_at = steady_clock::now() + std::chrono::milliseconds(50);
  while ((wait || steady_clock::now() < pause_at) && (task_ = queue_.take(wait))) {
    declined_ = nullptr;
    renderer_.clock().start(kRead);
    if (render_file()) continue;
    renderer_.clock().enter(kPython);
    return Request{task().ticket, task().slot};
  }
  return std::nullopt;
}

bool Worker::render_file() {
  try {
    const std::optional<Bytes> file = task().batch->read(task().slot, file_);
    return file && supply_bytes(*file);
  } catch (const std::exception&) {
    return false;  // The caller tries again, and gets the error where it can name the sample.
  }
}

bool Worker::supply_bytes(Bytes encoded) {
  const Batch& batch = *task().batch;
  try {
    deliver(renderer_.render_jpeg(encoded, batch.plan(), batch.key(task().slot)));
    return true;
  } catch (const jpeg::Declined& declined) {
    declined_ = declined.reason;
    renderer_.clock().enter(kPython);
    return false;
  }
}

void Worker::supply_pixels(const uint8_t* rgb, Size size) {
  const Batch& batch = *task().batch;
  deliver(renderer_.render_pixels(rgb, size, batch.plan(), batch.key(task().slot)));
}

void Worker::deliver(Image image) {
  renderer_.clock().enter(kOutput);
  task().batch->write(task().slot, image, kernels_);
  skip();
}

void Worker::skip() {
  queue_.finish(task(), renderer_.take_counters());
  task_.reset();
}

}  // namespace stoker
