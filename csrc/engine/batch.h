#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/block_pool.h"
#include "engine/fields.h"
#include "engine/reader.h"
#include "engine/renderer.h"
#include "plan/mixing.h"

namespace stoker {

// The samples of one batch: where each comes from and where it goes.
// Different threads may work on different slots at once.
class Batch {
 public:
  // With no path, pixels or file in memory, the caller will supply the sample.
  struct Input {
    const Plan* plan = nullptr;
    std::string path;
    Span span{};
    PixelView pixels{};
    CacheKey cache_key{};
    std::optional<uint64_t> position{};  // If set, its draws use this and not the slot's.
    bool mapped = false;                 // The pixels lie in a mapped file.
    bool upright = false;                // The image is turned as its EXIF orientation says.
    std::optional<SampleBoxes> boxes{};  // They are set only if its draws depend on them.
    Bytes encoded{};                     // An image file that is in memory.
    // If the span also holds the sample's target, the image is only this part of it. The rest
    // becomes the slot's note.
    struct Part {
      size_t start, stop;
    };
    std::optional<Part> image_part{};
  };

  // For each view, memory in which its images lie side by side. If there is none, because their
  // sizes are not known ahead, each image gets memory of its own.
  using Outputs = std::vector<std::span<uint8_t>>;

  // Slot i has position `first.position + i`. The plans, the memory of the inputs and the outputs
  // must outlive the work on the batch.
  Batch(SampleKey first, std::vector<Input> inputs, Outputs outputs);

  Batch(const Batch&) = delete;

  // Has the images, which are of this size, mixed once they are all there, unless one has failed.
  void mix_when_done(std::vector<Blend> blends, Size size);
  void mark_failed() { failed_ = true; }

  size_t size() const { return inputs_.size(); }
  const Input& input(size_t slot) const { return inputs_[slot]; }
  const Plan& plan(size_t slot) const { return *inputs_.at(slot).plan; }
  SampleKey key(size_t slot) const {
    const Input& own = inputs_[slot];
    return {first_.seed,
            first_.epoch,
            own.position.value_or(first_.position + slot),
            first_.slot + int(slot),
            first_.batch_size,
            own.boxes ? &*own.boxes : nullptr};
  }

  // Adds a mask or a second image to a slot, before the batch is submitted.
  Field& add_field(size_t slot, Field::Content content);
  std::span<const std::unique_ptr<Field>> fields(size_t slot) const { return fields_[slot]; }

  // How many samples a thread takes from the queue at once.
  size_t samples_per_task() const { return samples_per_task_; }

  // Returns null unless the slot's pixels are in memory.
  const PixelView* pixels(size_t slot) const {
    return slot < size() && inputs_[slot].pixels.data ? &inputs_[slot].pixels : nullptr;
  }

  // Returns the slot's file, or nothing if it has none or that cannot be read.
  std::optional<Encoded> read(size_t slot, Reader& reader);
  // Looks the slot's sample up in the renderer's cache, and keeps the entry's note.
  std::optional<CacheEntry> look_up(size_t slot, Renderer& renderer);
  // `memory` is for a batch that has no outputs.
  void write(size_t slot, PlanRunner& result, BlockPool& memory);

  // These two are for a cache of finished samples, which needs outputs.
  void store_views(size_t slot, CacheClient& cache) const;
  void write_views(size_t slot, const CacheEntry& entry);

  // The size of each image before any op, for which its draws were made.
  const std::vector<Size>& image_sizes() const { return image_sizes_; }
  // The EXIF orientation that each image was turned by, or 0 if the core did not decode it.
  const std::vector<int>& orientations() const { return orientations_; }
  void set_orientation(size_t slot, int orientation) { orientations_[slot] = orientation; }
  const std::string& note(size_t slot) const { return notes_.at(slot); }

  // Whoever reports the last samples does what is left for the batch as a whole.
  void finish_samples(size_t count, const Kernels& kernels, StageClock& clock);

  // Hands over an image of a batch that has no outputs.
  OwnedImage take_image(size_t slot, size_t view);

  // Whether any file read so far has been written to, replaced or removed since.
  bool is_stale() const;

  Counters counters;  // The queue adds to these until the batch is finished.

 private:
  size_t task_size() const;
  std::span<uint8_t> output(size_t slot, size_t view) const;

  SampleKey first_;
  std::vector<Input> inputs_;
  Outputs outputs_;
  size_t samples_per_task_;
  std::vector<std::vector<OwnedImage>> images_;  // By slot, and then by view.
  std::vector<std::atomic<uint64_t>> versions_;  // Each is 0 until its file is read.
  std::vector<Size> image_sizes_;
  std::vector<int> orientations_;
  std::vector<std::string> notes_;
  std::vector<std::vector<std::unique_ptr<Field>>> fields_;  // By slot.
  std::vector<Blend> blends_;
  Size mixed_size_;
  std::atomic<size_t> finished_ = 0;
  std::atomic<bool> failed_ = false;
};

}  // namespace stoker
