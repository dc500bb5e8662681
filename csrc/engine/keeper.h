#pragma once

#include <optional>
#include <vector>

#include "cache/cache_store.h"
#include "engine/reader.h"
#include "pixels/image.h"

namespace stoker {

// Which record of a cache is a sample's.
struct Mark {
  int64_t number = -1;   // negative if it is not to be kept
  uint64_t tag = 0;      // what it was made from; a record with another is out of date
  bool watched = false;  // So is one whose file has changed.
};

// A sample as a cache has it.
struct Kept {
  enum Form : int32_t { kFile, kCoefficients, kPixels, kViews };

  Form form;
  Size size;  // of the image, unless this is its file
  Bytes data;
  Bytes sealed_index;
  Bytes note;  // whatever Python wants back with it

  PixelView pixels() const;
};

// One thread's use of a cache. After `find` has missed, one of the `keep` functions may follow.
class Keeper {
 public:
  // The form that is wanted. `cache` may be null.
  Keeper(CacheStore* cache, Kept::Form level) : cache_(cache), level_(level) {}

  // `version` is set to the `version_of` a watched file.
  std::optional<Kept> find(Mark mark, const std::string& path, uint64_t& version);

  bool holds(Mark mark) const { return cache_ && mark.number >= 0 && cache_->holds(mark.number); }
  bool has_missed() const { return missed_.number >= 0; }
  // A file stands in for the coefficients of an image that has none.
  bool wants(Kept::Form form, size_t bytes) const;
  // Pixels stand in for the file of a sample that has none.
  bool wants_pixels(Size size, int channels, bool has_file) const;

  void set_note(Bytes note) { note_.assign(note.begin(), note.end()); }
  void forget() { missed_ = {}; }

  void keep_file(const Encoded& encoded);
  void keep_coefficients(Bytes packed);
  void keep_pixels(Image image, int channels);
  void keep_views(Size image, std::span<const Bytes> views);

 private:
  void keep(Kept::Form form, Size size, std::span<const Bytes> data, Bytes sealed_index);

  CacheStore* cache_;
  Kept::Form level_;
  Mark missed_;
  uint64_t version_ = 0;
  std::vector<uint8_t> note_;
  CacheStore::Reading reading_;
};

}  // namespace stoker
