#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "base/buffer.h"

namespace stoker {

// Memory for images whose sizes are not known ahead. A large block comes back when its last owner
// lets go, on any thread, and is used again: fresh memory costs a page fault and a clearing for
// every page, which is more than it costs to fill it with pixels. Blocks may outlive the pool.
class BlockPool {
 public:
  std::shared_ptr<uint8_t[]> allocate(size_t bytes) {
    if (bytes < kLeastPooled) return std::shared_ptr<uint8_t[]>(new uint8_t[bytes]);
    Block block = spares_->take(bytes);
    if (!block.data) block = new_block(bytes + bytes / 4);
    const auto give_back = [pool = std::weak_ptr(spares_), size = block.size](uint8_t* data) {
      Block returned{Memory(data), size};
      if (const auto spares = pool.lock()) spares->keep(std::move(returned));
    };
    return {block.data.release(), give_back};
  }

 private:
  static constexpr size_t kLeastPooled = 1 << 17;  // Below this, malloc recycles well by itself.
  static constexpr size_t kPage = 4096;
  static constexpr size_t kMostSpares = 32, kMostSpareBytes = 512 << 20;

  struct Free {
    void operator()(uint8_t* data) const { operator delete(data, std::align_val_t{kPage}); }
  };
  using Memory = std::unique_ptr<uint8_t, Free>;

  struct Block {
    Memory data;
    size_t size = 0;
  };

  class Spares {
   public:
    Spares() { blocks_.reserve(kMostSpares + 1); }  // So `keep` cannot throw.

    // Returns the smallest block that fits, unless it would waste more than half of itself.
    Block take(size_t bytes) {
      const std::lock_guard lock(mutex_);
      const auto waste = [&](const Block& own) { return own.size - bytes; };  // It wraps if small.
      const auto best = std::ranges::min_element(blocks_, {}, waste);
      if (best == blocks_.end() || waste(*best) > bytes) return {};
      Block block = std::move(*best);
      blocks_.erase(best);
      bytes_ -= block.size;
      return block;
    }

    // It never waits, since a forked child may have inherited the mutex while it was locked.
    void keep(Block block) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (!lock) return;
      bytes_ += block.size;
      blocks_.push_back(std::move(block));
      while (blocks_.size() > kMostSpares || bytes_ > kMostSpareBytes) {
        bytes_ -= blocks_.front().size;
        blocks_.erase(blocks_.begin());
      }
    }

   private:
    std::mutex mutex_;
    std::vector<Block> blocks_;  // The one that has been idle longest is first.
    size_t bytes_ = 0;
  };

  static Block new_block(size_t bytes) {
    const size_t size = round_up(bytes, kPage);
    Memory data(static_cast<uint8_t*>(operator new(size, std::align_val_t{kPage})));
#ifdef MADV_HUGEPAGE
    madvise(data.get(), size, MADV_HUGEPAGE);
#endif
    return {std::move(data), size};
  }

  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

}  // namespace stoker
