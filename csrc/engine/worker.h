#pragma once

#include "engine/renderer.h"
#include "engine/work_queue.h"

namespace stoker {

// One thread's loop over the queue: it finds each sample's image, renders it, and writes the result
// into the batch. It then does the same for the sample's masks and second images.
//
// The core never calls Python. When a sample needs it, `run` returns a request, and the caller
// answers it with `supply`, `supply_field` or `skip` before it calls `run` again.
class Worker {
 public:
  struct Request {
    uint64_t ticket;
    size_t slot;
  };

  Worker(WorkQueue& queue, const Kernels& kernels, IndexStore* index_store, int64_t max_pixels,
         Reader reader, CacheClient cache)
      : queue_(queue),
        renderer_(kernels, index_store, max_pixels, std::move(cache)),
        reader_(std::move(reader)) {}

  // Returns nothing once the queue is stopped. Unless `wait`, it also does so when there is no
  // work, and now and then in between, so that the caller can answer Ctrl-C.
  std::optional<Request> run(bool wait);

  // Answers a request for the image. Returns false if it is declined, and the request
  // then stays open.
  bool supply(ImageSource source);
  // These answer a request for a field with its file, as `supply` does, or with what is in it.
  bool supply_field(const Encoded& encoded);
  void supply_field(const MaskView& labels);
  void supply_field(const PixelView& pixels);
  // Finishes the current sample as a failure.
  void skip();

  CacheClient& cache() { return renderer_.cache(); }
  // The number of the field that the open request is for, or nothing if it is for the image.
  std::optional<size_t> field_number() const { return field_number_; }
  // The file of the open request, if the cache has it.
  Bytes cached_file() const { return cached_file_; }
  // Why the file of the open request was declined, or null if no decoder has seen it.
  const char* declined() const { return declined_; }

 private:
  bool take_task(bool wait);
  bool load_sample();
  bool load_field();
  bool load_cached(const CacheEntry& entry);
  bool load_pixels(const PixelView& pixels);
  std::optional<Encoded> read();
  void read_ahead();
  void finish_image();
  void finish_field();
  void finish_sample();
  const WorkQueue::Task& task() const { return task_.value(); }
  Batch& batch() const { return *task().batch; }
  Field& field() const { return *batch().fields(slot_)[field_number_.value()]; }

  WorkQueue& queue_;
  Renderer renderer_;
  Reader reader_;
  BlockPool image_memory_;
  BlockPool field_memory_;
  FieldRenderer field_renderer_{renderer_, field_memory_};
  ColdWatch cold_watch_;
  Bytes cached_file_;
  Buffer<uint8_t> mapped_copy_;
  std::optional<WorkQueue::Task> task_;
  size_t slot_ = 0;
  std::optional<size_t> field_number_;
  const char* declined_ = nullptr;
};

}  // namespace stoker
