#pragma once

#include "engine/renderer.h"
#include "engine/work_queue.h"

namespace stoker {

// One thread's loop over the queue.
//
// The core never calls into Python. Where a sample needs it, `run` returns, and its caller finishes
// that sample with `supply_bytes`, `supply_pixels` or `skip` before running again.
class Worker {
 public:
  struct Request {
    uint64_t ticket;
    size_t slot;
  };

  Worker(WorkQueue& queue, const Kernels& kernels, IndexStore* store, Decoding decoding,
         Reader reader, Keeper keeper)
      : queue_(queue),
        kernels_(kernels),
        renderer_(kernels, store, decoding),
        reader_(std::move(reader)),
        keeper_(std::move(keeper)) {}

  // Returns nothing once the queue is stopped. Unless `wait`, it also does so when there is no
  // work, and now and then in between, so that the caller can answer Ctrl-C.
  std::optional<Request> run(bool wait);

  // False if the fast decoder declines them; the request then stays open.
  bool supply_bytes(const Encoded& encoded);
  // `file` is what they were decoded from, if anything.
  void supply_pixels(const PixelView& pixels, Bytes file = {});
  void skip();

  Keeper& keeper() { return keeper_; }
  // The open request's file, if the cache has it.
  Bytes kept_file() const { return kept_file_; }

  // Why the fast decoder declined the open request; null if it has not seen the bytes.
  const char* declined() const { return declined_; }

 private:
  bool take_task(bool wait);
  std::optional<Encoded> read();
  void read_ahead();
  bool render();
  bool render_kept(const Kept& kept);
  void render_jpeg(const Encoded& encoded);
  PlanRunner& render_opened();
  bool render_mapped(const PixelView& pixels);
  void render_pixels(const PixelView& pixels);
  const WorkQueue::Task& task() const { return task_.value(); }
  void deliver(PlanRunner& result, const Encoded& encoded);
  void move_on();

  template <class Work>
  bool unless_declined(Work work) {
    try {
      work();
      return true;
    } catch (const jpeg::Declined& declined) {
      declined_ = declined.reason;
      renderer_.clock().enter(kPython);
      return false;
    }
  }

  WorkQueue& queue_;
  const Kernels& kernels_;
  Renderer renderer_;
  Reader reader_;
  ColdWatch cold_watch_;
  Keeper keeper_;
  Bytes kept_file_;
  Buffer<uint8_t> mapped_copy_;
  std::optional<WorkQueue::Task> task_;
  size_t slot_ = 0;
  const char* declined_ = nullptr;
};

}  // namespace stoker
