#include "engine/cache_client.h"

#include <cstring>

#include "base/random.h"
#include "engine/reader.h"

namespace stoker {
namespace {

// A record is this header, the data, the stored index and the note. The header fills a cache line,
// so the data starts on one.
struct EntryHeader {
  uint64_t tag;
  uint64_t version;
  uint64_t data_bytes;
  uint64_t index_bytes;
  Size size;
  int64_t form;
  int64_t decoder;
  int64_t unused = 0;
};
static_assert(sizeof(EntryHeader) == kCacheLine);

uint64_t tag_with_path(uint64_t tag, const std::string& path) {
  for (size_t at = 0; at < path.size(); at += sizeof tag) {
    uint64_t word = 0;
    std::memcpy(&word, &path[at], std::min(sizeof word, path.size() - at));
    tag = extend_key(tag, word);
  }
  return tag;
}

}  // namespace

// As in an Image, each row has a line for each channel, but there is no padding.
PixelView CacheEntry::pixels() const {
  const ptrdiff_t row_stride = data.size() / size.height;
  return {data.data(), size, int(row_stride / size.width), row_stride, 1, size.width};
}

std::optional<CacheEntry> CacheClient::find(CacheKey key, const std::string& path,
                                            uint64_t& version) {
  cancel();
  if (!store_ || key.number < 0) return std::nullopt;
  if (key.watched) key.tag = tag_with_path(key.tag, path);
  version = version_ = key.watched ? version_of(path) : 0;
  const Bytes record = store_->find(key.number, reading_);
  if (record.size() >= sizeof(EntryHeader)) {
    EntryHeader found;
    std::memcpy(&found, record.data(), sizeof found);
    // A file that cannot be reached has not been seen to change.
    if (found.tag == key.tag && (found.version == version || version == kUnreadable)) {
      const Bytes body = record.subspan(sizeof found);
      return CacheEntry{CacheEntry::Form(found.form),
                        int(found.decoder),
                        found.size,
                        body.first(found.data_bytes),
                        body.subspan(found.data_bytes, found.index_bytes),
                        body.subspan(found.data_bytes + found.index_bytes)};
    }
    reading_.release();
    store_->drop(key.number);
  }
  missed_ = key;
  note_.clear();
  return std::nullopt;
}

bool CacheClient::wants(CacheEntry::Form form, size_t bytes) const {
  const bool is_substitute = form == CacheEntry::kFile && level_ == CacheEntry::kRepacked;
  return has_missed() && (form == level_ || is_substitute) && store_->has_room(bytes);
}

bool CacheClient::wants_pixels(Size size, int channels, bool has_file) const {
  const size_t bytes = size_t(size.width) * size.height * channels;
  return wants(CacheEntry::kPixels, bytes) || (!has_file && wants(CacheEntry::kFile, bytes));
}

void CacheClient::store_file(const Encoded& encoded) {
  store(CacheEntry::kFile, {}, {&encoded.file, 1}, encoded.stored_index);
}

void CacheClient::store_repacked(Bytes repacked, int decoder) {
  if (wants(CacheEntry::kRepacked, repacked.size()))
    store(CacheEntry::kRepacked, {}, {&repacked, 1}, {}, decoder);
}

void CacheClient::store_pixels(Image image) {
  std::vector<Bytes> lines;
  lines.reserve(size_t(image.size.height) * image.channels);
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < image.channels; ++c) lines.emplace_back(image.line(y, c), image.size.width);
  }
  store(CacheEntry::kPixels, image.size, lines);
}

void CacheClient::store_views(Size image, std::span<const Bytes> views) {
  store(CacheEntry::kViews, image, views);
}

void CacheClient::store(CacheEntry::Form form, Size size, std::span<const Bytes> data,
                        Bytes stored_index, int decoder) {
  EntryHeader header{missed_.tag, version_, 0, stored_index.size(), size, form, decoder};
  for (const Bytes part : data) header.data_bytes += part.size();
  std::vector<Bytes> parts{{reinterpret_cast<const uint8_t*>(&header), sizeof header}};
  parts.insert(parts.end(), data.begin(), data.end());
  parts.insert(parts.end(), {stored_index, Bytes(note_)});
  store_->put(missed_.number, parts);
  cancel();
}

}  // namespace stoker
