#include "engine/read_ahead.h"

#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxThreads = 8;
constexpr size_t kRequestsPerThread = 4;
// If the threads fall behind, the oldest requests have been overtaken by the workers.
constexpr size_t kMaxRequests = 4096;
constexpr int64_t kMaxBytesAhead = 16 << 20;  // of one file

// A single slow read may only mean that the thread was preempted.
constexpr int kSlowRead = 8, kAlarm = 3 * kSlowRead - 4;

void ask_for(const File& file, Span span) {
  const bool whole = span.length < 0;
  if (span.length == 0) return;  // To the system, that would mean the rest of the file.
  const off_t offset = whole ? 0 : span.offset;
  const int length =
      static_cast<int>(whole ? kMaxBytesAhead : std::min(span.length, kMaxBytesAhead));
#if defined(__APPLE__)
  radvisory advice{offset, length};
  fcntl(file.descriptor(), F_RDADVISE, &advice);
#else
  posix_fadvise(file.descriptor(), offset, length, POSIX_FADV_WILLNEED);
#endif
}

}  // namespace

struct ReadAhead::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<std::string, Span>> requests;
  size_t threads = 0;
  bool stopped = false;
};

ReadAhead::ReadAhead() : shared_(std::make_shared<Shared>()) {}

ReadAhead::~ReadAhead() {
  const std::lock_guard lock(shared_->mutex);
  shared_->stopped = true;
  shared_->changed.notify_all();
}

void ReadAhead::request(std::string path, Span span) {
  const std::lock_guard lock(shared_->mutex);
  auto& requests = shared_->requests;
  if (requests.size() == kMaxRequests) requests.pop_front();
  requests.emplace_back(std::move(path), span);
  shared_->changed.notify_one();
  if (shared_->threads >= std::min(kMaxThreads, divide_up(requests.size(), kRequestsPerThread)))
    return;
  try {
    std::thread(serve, shared_).detach();
    ++shared_->threads;
  } catch (const std::system_error&) {  // The files are then only read when they are due.
  }
}

void ReadAhead::serve(const std::shared_ptr<Shared>& shared) {
  std::unique_lock lock(shared->mutex);
  const auto is_needed = [&] { return shared->stopped || !shared->requests.empty(); };
  while (shared->changed.wait_for(lock, 2s, is_needed) && !shared->stopped) {
    const auto [path, span] = std::move(shared->requests.front());
    shared->requests.pop_front();
    lock.unlock();
    if (const File file(path.c_str(), O_RDONLY); file) ask_for(file, span);
    lock.lock();
  }
  --shared->threads;
}

// A fast disk is hardly slower than a sandbox's page cache, so there the system has to confirm it.
// It does not count the reads of every file system, but those that it leaves out are far slower.
void ColdWatch::note_read(std::chrono::nanoseconds took, size_t bytes) {
  const std::chrono::nanoseconds waited = took - std::chrono::nanoseconds(bytes / 4);
  const bool slow = waited > 1ms || (waited > 50us && has_read_blocks());
  score_ = std::max(0, score_ + (slow ? kSlowRead : -1));
}

bool ColdWatch::take_alarm() { return score_ >= kAlarm && std::exchange(score_, 0); }

bool ColdWatch::has_read_blocks() {
#if defined(RUSAGE_THREAD)
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return std::exchange(blocks_, usage.ru_inblock) != usage.ru_inblock;
#else
  return blocks_ != 0;
#endif
}

}  // namespace stoker
