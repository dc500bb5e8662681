#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cache/cache_store.h"
#include "codecs/decoder.h"

namespace stoker {

// Identifies a sample's record in a cache.
struct CacheKey {
  int64_t number = -1;   // It is negative if the sample is not to be cached.
  uint64_t tag = 0;      // It stands for the sample's origin. A record with another is out of date.
  bool watched = false;  // If set, a record is also out of date once the sample's file has changed.
};

// A sample as a cache holds it.
struct CacheEntry {
  // These are the cache levels "encoded", "coefficients", "decoded" and "transformed".
  enum Form : int32_t { kFile, kRepacked, kPixels, kViews };

  Form form;
  int decoder;  // For kRepacked, the number of the decoder that made it.
  Size size;    // For kPixels and kViews, the size of the image before any op.
  Bytes data;
  Bytes stored_index;
  Bytes note;  // Whatever Python wants back with the sample, such as its target.

  PixelView pixels() const;
};

// One thread's use of a cache. After `find` has missed, one of the `store` functions may follow.
class CacheClient {
 public:
  // This one has no cache, and so never finds or wants anything.
  CacheClient() = default;
  // `level` is the form in which samples are stored. `store` may be null.
  CacheClient(CacheStore* store, CacheEntry::Form level) : store_(store), level_(level) {}

  // The entry lives until the next call. For a watched key, `version` is set to the `version_of`
  // the file at `path`.
  std::optional<CacheEntry> find(CacheKey key, const std::string& path, uint64_t& version);

  bool holds(CacheKey key) const { return store_ && key.number >= 0 && store_->holds(key.number); }
  bool has_missed() const { return missed_.number >= 0; }
  // An image that its decoder cannot repack is stored as a file instead.
  bool wants(CacheEntry::Form form, size_t bytes) const;
  // A sample that has no file is stored as pixels instead.
  bool wants_pixels(Size size, int channels, bool has_file) const;

  void set_note(Bytes note) { note_.assign(note.begin(), note.end()); }
  // Gives up storing the sample that was missed.
  void cancel() { missed_ = {}; }

  void store_file(const Encoded& encoded);
  void store_repacked(Bytes repacked, int decoder);
  void store_pixels(Image image);
  void store_views(Size image, std::span<const Bytes> views);

 private:
  void store(CacheEntry::Form form, Size size, std::span<const Bytes> data, Bytes stored_index = {},
             int decoder = 0);

  CacheStore* store_ = nullptr;
  CacheEntry::Form level_ = CacheEntry::kFile;
  CacheKey missed_;
  uint64_t version_ = 0;
  std::vector<uint8_t> note_;
  CacheStore::Reading reading_;  // It keeps the last entry that was found from being overwritten.
};

}  // namespace stoker
