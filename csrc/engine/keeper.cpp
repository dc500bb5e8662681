#include "engine/keeper.h"

#include <cstring>

#include "base/random.h"

namespace stoker {
namespace {

// A record is this, the data, the sealed index and the note. It
// fills a cache line, so the data starts on one.
struct Preface {
  uint64_t tag;
  uint64_t version;
  uint64_t data_bytes;
  uint64_t index_bytes;
  Size size;
  int64_t form;
  int64_t unused[2] = {};
};

uint64_t tag_with_path(uint64_t tag, const std::string& path) {
  for (size_t at = 0; at < path.size(); at += sizeof tag) {
    uint64_t word = 0;
    std::memcpy(&word, &path[at], std::min(sizeof word, path.size() - at));
    tag = extend_key(tag, word);
  }
  return tag;
}

}  // namespace

// As in an Image, each row has a line for each channel; but there is no padding.
PixelView Kept::pixels() const {
  const ptrdiff_t row_stride = data.size() / size.height;
  return {data.data(), size, row_stride, 1, row_stride == size.width ? 0 : size.width};
}

std::optional<Kept> Keeper::find(Mark mark, const std::string& path, uint64_t& version) {
  forget();
  if (!cache_ || mark.number < 0) return std::nullopt;
  if (mark.watched) mark.tag = tag_with_path(mark.tag, path);
  version = version_ = mark.watched ? version_of(path) : 0;
  if (const Bytes record = cache_->find(mark.number, reading_); record.size() >= sizeof(Preface)) {
    Preface found;
    std::memcpy(&found, record.data(), sizeof found);
    // A file that cannot be reached has not been seen to change.
    if (found.tag == mark.tag && (found.version == version || version == kUnreadable)) {
      const Bytes body = record.subspan(sizeof found);
      return Kept{Kept::Form(found.form), found.size, body.first(found.data_bytes),
                  body.subspan(found.data_bytes, found.index_bytes),
                  body.subspan(found.data_bytes + found.index_bytes)};
    }
    reading_.release();
    cache_->drop(mark.number);
  }
  missed_ = mark;
  note_.clear();
  return std::nullopt;
}

bool Keeper::wants(Kept::Form form, size_t bytes) const {
  const bool stands_in = form == Kept::kFile && level_ == Kept::kCoefficients;
  return has_missed() && (form == level_ || stands_in) && cache_->has_room(bytes);
}

bool Keeper::wants_pixels(Size size, int channels, bool has_file) const {
  const size_t bytes = size_t(size.width) * size.height * channels;
  return wants(Kept::kPixels, bytes) || (!has_file && wants(Kept::kFile, bytes));
}

void Keeper::keep_file(const Encoded& encoded) {
  if (wants(Kept::kFile, encoded.file.size()))
    keep(Kept::kFile, {}, {&encoded.file, 1}, encoded.sealed_index);
}

void Keeper::keep_coefficients(Bytes packed) {
  if (wants(Kept::kCoefficients, packed.size())) keep(Kept::kCoefficients, {}, {&packed, 1}, {});
}

void Keeper::keep_pixels(Image image, int channels) {
  std::vector<Bytes> lines;
  lines.reserve(size_t(image.size.height) * channels);
  for (int y = 0; y < image.size.height; ++y) {
    for (int c = 0; c < channels; ++c) lines.emplace_back(image.line(y, c), image.size.width);
  }
  keep(Kept::kPixels, image.size, lines, {});
}

void Keeper::keep_views(Size image, std::span<const Bytes> views) {
  keep(Kept::kViews, image, views, {});
}

void Keeper::keep(Kept::Form form, Size size, std::span<const Bytes> data, Bytes sealed_index) {
  Preface preface{missed_.tag, version_, 0, sealed_index.size(), size, form};
  for (const Bytes part : data) preface.data_bytes += part.size();
  std::vector<Bytes> parts{{reinterpret_cast<const uint8_t*>(&preface), sizeof preface}};
  parts.insert(parts.end(), data.begin(), data.end());
  parts.insert(parts.end(), {sealed_index, Bytes(note_)});
  cache_->put(missed_.number, parts);
  forget();
}

}  // namespace stoker
