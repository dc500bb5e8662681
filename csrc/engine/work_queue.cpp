#include "engine/work_queue.h"

#include <stdexcept>

namespace stoker {

void WorkQueue::submit(Batch& batch) {
  const size_t tasks = divide_up(batch.size(), batch.samples_per_task());
  if (tasks == 0) throw std::invalid_argument("a batch needs a sample");
  std::unique_lock lock(mutex_);
  entries_.push_back({&batch});
  lock.unlock();
  if (tasks == 1) {
    work_added_.notify_one();
  } else {
    work_added_.notify_all();
  }
}

std::optional<WorkQueue::Task> WorkQueue::take(bool wait) {
  std::unique_lock lock(mutex_);
  const auto has_work = [&] { return first_untaken_ < first_unfinished_ + entries_.size(); };
  if (wait) work_added_.wait(lock, [&] { return stopped_ || has_work(); });
  if (stopped_ || !has_work()) return std::nullopt;
  Entry& entry = entries_[first_untaken_ - first_unfinished_];
  const size_t count = std::min(entry.batch->samples_per_task(), entry.batch->size() - entry.taken);
  const Task task{entry.batch, first_untaken_, entry.taken, count};
  entry.taken += count;
  if (entry.taken == entry.batch->size()) ++first_untaken_;
  return task;
}

void WorkQueue::finish(const Task& task, const Counters& counters) {
  std::unique_lock lock(mutex_);
  task.batch->counters.add(counters);
  entries_[task.ticket - first_unfinished_].finished += task.count;
  const uint64_t before = first_unfinished_;
  while (!entries_.empty() && entries_.front().finished == entries_.front().batch->size()) {
    entries_.pop_front();
    ++first_unfinished_;
  }
  if (first_unfinished_ == before) return;
  lock.unlock();
  batch_finished_.notify_all();
}

std::vector<Batch::Input> WorkQueue::take_upcoming() {
  std::vector<Batch::Input> upcoming;
  if (read_ahead_left_ <= 0) return upcoming;
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    entry.read_ahead = std::max(entry.read_ahead, entry.taken);
    while (entry.read_ahead < entry.batch->size() && upcoming.size() < kReadAheadAtOnce) {
      upcoming.push_back(entry.batch->input(entry.read_ahead));
      for (const auto& field : entry.batch->fields(entry.read_ahead++))
        upcoming.push_back({.path = field->path, .span = field->span});
    }
  }
  read_ahead_left_ -= upcoming.size();
  return upcoming;
}

bool WorkQueue::wait_for(uint64_t ticket, std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  batch_finished_.wait_for(lock, timeout, [&] { return stopped_ || first_unfinished_ > ticket; });
  return first_unfinished_ > ticket;
}

uint64_t WorkQueue::first_unfinished() {
  const std::lock_guard lock(mutex_);
  return first_unfinished_;
}

void WorkQueue::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  work_added_.notify_all();
  batch_finished_.notify_all();
}

}  // namespace stoker
