#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "engine/reader.h"

namespace stoker {

// Asks the system for files that will be read soon. A worker has one read in flight at a time, and
// none while it decodes, which would leave a disk mostly idle.
//
// Opening a file can block as long as reading it, so this has threads of its own. They come with
// the first request and go when there are none, and nothing ever waits for them.
class ReadAhead {
 public:
  ReadAhead();
  ~ReadAhead();

  void request(std::string path, Span span);

 private:
  struct Shared;
  static void serve(const std::shared_ptr<Shared>& shared);

  std::shared_ptr<Shared> shared_;
};

// Tells from one thread's reads whether its files are in the page cache. If they are, asking for
// them ahead would only cost time.
class ColdWatch {
 public:
  void note_read(std::chrono::nanoseconds took, size_t bytes);

  // Returns true once for each run of slow reads.
  bool take_alarm();

 private:
  bool has_read_blocks();

  int score_ = 0;
  long blocks_ = 0;
};

}  // namespace stoker
