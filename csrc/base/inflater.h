#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/buffer.h"

namespace stoker {

// Decompresses DEFLATE streams for one thread, with libdeflate.
//
// The core does not link to that library. The `deflate` wheel has it built for every platform, and
// the bindings pass the path of the wheel's shared object to `load`. Only libdeflate's public C
// functions are called, whose handles are opaque, so no Python runs and no GIL is needed.
class Inflater {
 public:
  enum Wrapper { kRaw, kZlib };

  // No stream inflates to more than this many times its length.
  static constexpr size_t kBestRatio = 1032;
  // When the output is cut short, the last match that did not fit may leave this much unwritten.
  static constexpr size_t kLongestMatch = 258;

  // Looks the functions up in a shared object. Call it once, before any thread inflates. If it
  // lacks them, `is_available` stays false and every stream fails.
  static void load(const std::string& path);
  static bool is_available();

  // Returns the size of the result, or nothing if the stream is damaged or `to` is too small. Bytes
  // may follow the stream. A zlib stream's checksum is verified.
  std::optional<size_t> inflate(Wrapper wrapper, Bytes from, std::span<uint8_t> to);

 private:
  struct Free {
    void operator()(void* decompressor) const;
  };

  std::unique_ptr<void, Free> decompressor_;
};

}  // namespace stoker
