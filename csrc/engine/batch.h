#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/counters.h"
#include "plan/steps.h"
#include "simd/kernels.h"

namespace stoker {

// The samples of one step: where each comes from and where it goes.
// Different threads may work on different slots at once.
class Batch {
 public:
  struct Loose {
    Size size;
    std::unique_ptr<uint8_t[]> data;
  };

  // Slot i has position `first.position + i`. An empty path means that the caller will supply the
  // sample. Samples are written side by side into `output`, which must outlive the work on them; if
  // that is empty, because their sizes are not known ahead, each gets memory of its own.
  Batch(Plan plan, SampleKey first, std::vector<std::string> paths, std::span<uint8_t> output);

  Batch(const Batch&) = delete;

  size_t size() const { return paths_.size(); }
  const Plan& plan() const { return plan_; }
  SampleKey key(size_t slot) const { return {first_.seed, first_.epoch, first_.position + slot}; }

  // The slot's file, or nothing if it has none or that cannot be read.
  std::optional<Bytes> read(size_t slot, Buffer<uint8_t>& buffer);
  void write(size_t slot, Image image, const Kernels& kernels);
  Loose take_loose(size_t slot) { return std::move(loose_.at(slot)); }

  // Whether any file read so far has been written to, replaced or removed since.
  bool is_stale() const;

  Counters counters;  // The queue adds to these until the batch is finished.

 private:
  Plan plan_;
  SampleKey first_;
  std::vector<std::string> paths_;
  std::span<uint8_t> output_;
  std::vector<Loose> loose_;
  std::vector<std::atomic<uint64_t>> stamps_;  // 0 until read
};

}  // namespace stoker
