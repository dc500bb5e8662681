#include "engine/renderer.h"

#include <utility>

#include "base/crc32.h"

namespace stoker {

ImageSource ImageSource::of(const CacheEntry& entry) {
  if (entry.form == CacheEntry::kPixels) return {.pixels = entry.pixels()};
  if (entry.form == CacheEntry::kRepacked)
    return {.encoded = {entry.data}, .repacked_by = entry.decoder};
  return {.encoded = {entry.data, entry.stored_index}};
}

Renderer::Renderer(const Kernels& kernels, IndexStore* index_store, int64_t max_pixels,
                   CacheClient cache)
    : context_{kernels, clock_, counters_, index_store},
      max_pixels_(max_pixels),
      cache_(std::move(cache)),
      decoders_(context_),
      upright_reader_(kernels),
      runner_(kernels, clock_) {}

std::optional<CacheEntry> Renderer::look_up(CacheKey key, const std::string& path,
                                            uint64_t& version) {
  const std::optional<CacheEntry> entry = cache_.find(key, path, version);
  counters_.cache_hits += entry.has_value();
  counters_.cache_misses += cache_.has_missed();
  return entry;
}

PlanRunner& Renderer::render(const ImageSource& source, const Plan& plan, SampleKey key) {
  const Bytes file = source.encoded.file;
  if (const PixelView& pixels = source.pixels; pixels.data) {
    orientation_ = 0;
    if (cache_.wants_pixels(pixels.size, pixels.channels, !file.empty())) {
      PixelReader rows(kernels(), pixels, Box::whole(pixels.size));
      cache_pixels(rows, pixels.size);
    }
    render_pixels(pixels, plan, key);
  } else {
    render_encoded(source, plan, key);
  }
  // Only now is the file known to be good, and so worth keeping.
  if (!file.empty() && cache_.wants(CacheEntry::kFile, file.size())) {
    clock_.enter(kCache);
    cache_.store_file(source.encoded);
  }
  return runner_;
}

void Renderer::render_encoded(const ImageSource& source, const Plan& plan, SampleKey key) {
  const Encoded& encoded = source.encoded;
  const bool is_repacked = source.repacked_by >= 0;
  const int number = is_repacked ? source.repacked_by : Decoders::choose(encoded.file);
  Decoder& decoder = decoders_[number];
  const ImageInfo info =
      is_repacked ? decoder.open_repacked(encoded.file) : open(decoder, encoded, source.upright);
  const Size size = Orientation::of(orientation_ = info.orientation).upright(info.size);

  if (cache_.wants_pixels(size, info.channels, true)) {
    const Image whole = cache_pixels(upright_rows(decoder, info, Box::whole(size)), size);
    return render_pixels(PixelView::of(whole), plan, key);
  }
  const size_t bytes = encoded.file.size() + encoded.stored_index.size();
  const Bytes repacked = cache_.wants(CacheEntry::kRepacked, bytes) ? decoder.repack() : Bytes();
  clock_.enter(kResize);
  runner_.run(upright_rows(decoder, info, runner_.prepare(plan, key, size)));
  if (repacked.empty()) return;
  clock_.enter(kCache);
  cache_.store_repacked(repacked, number);
}

void Renderer::render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key) {
  clock_.enter(kResize);
  PixelReader rows(kernels(), pixels, runner_.prepare(plan, key, pixels.size));
  runner_.run(rows);
}

FileInfo Renderer::open_file(Bytes file) {
  const int number = Decoders::choose(file);
  open_file_ = {file, number, open(decoders_[number], {file}, false), {}};
  return decoders_[number].describe();
}

void Renderer::check_open_file(CacheKey key, bool counted) {
  const Counters before = counters_;
  auto& [file, number, info, pixels] = open_file_;
  Decoder& decoder = decoders_[number];
  uint64_t version;
  const std::optional<CacheEntry> entry = look_up(key, {}, version);
  if (entry && entry->form == CacheEntry::kPixels) {
    pixels = entry->pixels();
  } else if (entry && entry->form == CacheEntry::kRepacked && entry->decoder == number) {
    info = decoder.open_repacked(entry->data);
  } else if (cache_.wants_pixels(info.size, info.channels, true)) {
    pixels = PixelView::of(cache_pixels(decoder.rows(Box::whole(info.size)), info.size));
  } else {
    decoder.check();
    const bool repacks = cache_.wants(CacheEntry::kRepacked, file.size());
    const Bytes repacked = repacks ? decoder.repack() : Bytes();
    clock_.enter(kCache);
    if (!repacked.empty()) cache_.store_repacked(repacked, number);
    if (cache_.wants(CacheEntry::kFile, file.size())) cache_.store_file({file});
  }
  cache_.cancel();
  if (!counted) counters_ = before;
}

PlanRunner& Renderer::render_open_file(const Plan& plan, SampleKey key) {
  const auto& [file, number, info, pixels] = open_file_;
  if (pixels.data) {
    render_pixels(pixels, plan, key);
  } else {
    clock_.enter(kResize);
    runner_.run(decoders_[number].rows(runner_.prepare(plan, key, info.size)));
  }
  return runner_;
}

// Reads a whole image, stores it in the cache, and returns it.
Image Renderer::cache_pixels(RowReader& rows, Size size) {
  const Image image = allocate_image(whole_image_, size, rows.channels());
  rows.read(image);
  clock_.enter(kCache);
  cache_.store_pixels(image);
  return image;
}

ImageInfo Renderer::open(Decoder& decoder, const Encoded& encoded, bool upright) const {
  const ImageInfo info = decoder.open(encoded, upright);
  if (int64_t{info.size.width} * info.size.height > max_pixels_)
    throw Declined{"more pixels than Pillow's limit"};
  if (encoded.checksum && !decoder.verifies_checksum() && crc32(encoded.file) != *encoded.checksum)
    throw Declined{"wrong checksum"};
  return info;
}

RowReader& Renderer::upright_rows(Decoder& decoder, ImageInfo info, Box window) {
  if (info.orientation == 1) return decoder.rows(window);
  upright_reader_.open([&decoder](Box stored) -> RowReader& { return decoder.rows(stored); },
                       Orientation::of(info.orientation), info.size, info.channels, window);
  return upright_reader_;
}

StoredValues Renderer::stored_values(Bytes file) {
  Decoder& decoder = decoders_[Decoders::choose(file)];
  return decoder.stored_values(Box::whole(open(decoder, {file}, false).size));
}

std::vector<uint8_t> Renderer::index_to_store(Bytes file) {
  Decoder& decoder = decoders_[Decoders::choose(file)];
  open(decoder, {file}, false);
  return decoder.index_to_store();
}

Counters Renderer::take_counters() {
  counters_.nanoseconds = clock_.take();
  return std::exchange(counters_, {});
}

}  // namespace stoker
