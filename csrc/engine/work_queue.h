#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "engine/batch.h"
#include "engine/read_ahead.h"

namespace stoker {

// Hands out samples, oldest batch first: one at a time, or tiny ones a few together. A slow sample
// holds up only its own thread: the others move on to later batches.
class WorkQueue {
 public:
  struct Task {
    Batch* batch;
    uint64_t ticket;
    size_t first;  // The first slot.
    size_t count;
  };

  // Batches get tickets from 0 up. A batch must live until it is finished or the workers have
  // stopped.
  void submit(Batch& batch);

  // Returns nothing once stopped. Unless `wait`, it also does so when there is no work.
  std::optional<Task> take(bool wait);
  void finish(const Task& task, const Counters& counters);

  // Returns true as soon as this batch and all before it are finished, and false after `timeout`
  // or once stopped.
  bool wait_for(uint64_t ticket, std::chrono::duration<double> timeout);

  // A worker calls the first when its reads are slow. Each call of the second then returns a few
  // more of the samples that no thread has taken yet, for their files to be read ahead.
  void start_reading_ahead() { read_ahead_left_ = kReadAheadSamples; }
  std::vector<Batch::Input> take_upcoming();
  ReadAhead& read_ahead() { return read_ahead_; }

  // All batches with a lower ticket are finished.
  uint64_t first_unfinished();

  void stop();

 private:
  // Reading ahead hides the signs of a cold disk, so now and then it stops to see if they are back.
  static constexpr int64_t kReadAheadSamples = 4096;
  static constexpr size_t kReadAheadAtOnce = 16;

  struct Entry {
    Batch* batch;
    size_t taken = 0;
    size_t finished = 0;
    size_t read_ahead = 0;
  };

  std::mutex mutex_;
  std::condition_variable work_added_;
  std::condition_variable batch_finished_;
  std::deque<Entry> entries_;
  uint64_t first_unfinished_ = 0;  // The ticket of entries_.front().
  uint64_t first_untaken_ = 0;
  bool stopped_ = false;
  std::atomic<int64_t> read_ahead_left_ = 0;
  ReadAhead read_ahead_;
};

}  // namespace stoker
