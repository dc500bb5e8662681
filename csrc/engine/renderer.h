#pragma once

#include "codecs/decoder.h"
#include "engine/cache_client.h"
#include "pixels/readers.h"
#include "plan/pipeline.h"

namespace stoker {

// The image to render: an encoded file, pixels, or what a decoder has repacked for a cache.
struct ImageSource {
  Encoded encoded{};     // Together with `pixels`, it is the file that Pillow made them from.
  PixelView pixels{};    // They are used if they have data.
  int repacked_by = -1;  // Unless it is negative, `encoded.file` is what this decoder repacked.
  bool upright = false;  // An encoded file is turned as its EXIF orientation says.

  // `entry` must not hold finished views.
  static ImageSource of(const CacheEntry& entry);
};

// The one way from an image to its final pixels, for batches and for single images alike.
//
// A renderer is one thread's context: its decoders, its seek indexes, its cache, its counters and
// its scratch memory.
class Renderer {
 public:
  // `index_store` may be null. Images of more than `max_pixels` are declined, for Pillow to refuse.
  Renderer(const Kernels& kernels, IndexStore* index_store, int64_t max_pixels,
           CacheClient cache = {});
  Renderer(const Renderer&) = delete;

  // Looks an image up in the cache (see CacheClient::find), and counts the hit or the miss. After a
  // miss, the next `render` that succeeds stores its image there.
  std::optional<CacheEntry> look_up(CacheKey key, const std::string& path, uint64_t& version);

  // Makes the draws for `key`, and runs the plan on the part of the image that the views depend on.
  // The result lives until the next call. Throws Declined if the file has to go to Pillow, and
  // std::invalid_argument if an op does not fit the image.
  PlanRunner& render(const ImageSource& source, const Plan& plan, SampleKey key);

  // The EXIF orientation that the last `render` applied, or 0 if it was given pixels.
  int orientation() const { return orientation_; }

  // These split `render` into stages, for a file that may be rendered several times or never. Each
  // needs the one before it, and any other use of a file or of the cache in between undoes them.
  // All may throw Declined.

  // Reads the headers. The bytes must stay valid while the file is open.
  FileInfo open_file(Bytes file);
  // Makes sure that the whole file is sound, by the cache, by its seek index or by reading it, and
  // stores it in the cache. A file that is opened again is not `counted` again.
  void check_open_file(CacheKey key, bool counted);
  PlanRunner& render_open_file(const Plan& plan, SampleKey key);

  // Returns all that a file stores, which lives until the next call. Throws Declined.
  StoredValues stored_values(Bytes file);

  // Returns what a pack may store beside the file to make its first read quick. Throws Declined.
  std::vector<uint8_t> index_to_store(Bytes file);

  void set_index_store(IndexStore* store) { context_.index_store = store; }
  void set_max_pixels(int64_t count) { max_pixels_ = count; }
  const Kernels& kernels() const { return context_.kernels; }
  CacheClient& cache() { return cache_; }
  StageClock& clock() { return clock_; }

  // Returns the counts and the times since the last call.
  Counters take_counters();

 private:
  void render_encoded(const ImageSource& source, const Plan& plan, SampleKey key);
  void render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key);
  Image cache_pixels(RowReader& rows, Size size);
  ImageInfo open(Decoder& decoder, const Encoded& encoded, bool upright) const;
  RowReader& upright_rows(Decoder& decoder, ImageInfo info, Box window);

  StageClock clock_;
  Counters counters_;
  DecoderContext context_;
  int64_t max_pixels_;
  int orientation_ = 0;
  CacheClient cache_;
  Decoders decoders_;
  UprightReader upright_reader_;
  Buffer<uint8_t> whole_image_;
  PlanRunner runner_;

  struct OpenFile {
    Bytes bytes;
    int decoder;
    ImageInfo info;
    PixelView pixels;  // They have data if the cache holds the file decoded.
  } open_file_{};
};

}  // namespace stoker
