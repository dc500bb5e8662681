#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/counters.h"
#include "pixels/image.h"

// The interface of an image decoder. codecs/table.cpp lists the decoders, and docs/core.md shows
// how to add one.

namespace stoker {

class IndexStore;
struct Kernels;

// Thrown for a file that a decoder does not take, or has any doubt about. It is not an error:
// Pillow then decides what the file holds. `stats()` shows the reason, which must be a constant.
struct Declined {
  const char* reason;
};

// An image file in memory, with what its container has stored about it.
struct Encoded {
  Bytes file;
  Bytes stored_index{};                // What `Decoder::index_to_store` gave, if anything.
  std::optional<uint32_t> checksum{};  // The CRC-32 that the file should have.
};

struct ImageInfo {
  Size size;            // As the image is stored, before any orientation is applied.
  int channels;         // 1 for grey, or 3 for RGB.
  int orientation = 1;  // EXIF's number, from 1 (upright) to 8.
};

// What a file's headers say, for code that has to answer as Pillow's `Image.open` would.
struct FileInfo {
  Size size;
  int channels;       // 1 for grey, or 3 for RGB.
  bool has_metadata;  // It has EXIF or XMP data.
  int orientation;    // EXIF's number, or 0 if only Pillow can tell.
  const char* format = "JPEG";
  bool has_trailer = false;  // Metadata follows the pixels, and Pillow reads it when it loads them.
};

// A window of what a file stores, as `numpy.array(Image.open(file))` gives it.
struct StoredValues {
  PixelView pixels;  // Its strides are in bytes, and its values need not be aligned.
  int item_bytes;    // 1, or 2 for a uint16_t.
  const char* mode;  // Pillow's name, such as "P" for palette indices. In "1", a value is 0 or 1.
};

// What one thread's decoders work with. It outlives them.
struct DecoderContext {
  const Kernels& kernels;
  StageClock& clock;
  Counters& counters;
  IndexStore* index_store;  // It may be null.
};

inline bool starts_with(Bytes file, std::string_view prefix) {
  return std::string_view(reinterpret_cast<const char*>(file.data()), file.size())
      .starts_with(prefix);
}

// Decodes one image at a time, on one thread, and keeps its buffers from one image to the next.
// It gives the pixels of Pillow's `convert("RGB")`, with one channel where all three would be equal
// by the format, and any call may throw Declined. A decoder also has:
//
//   static constexpr const char* kFormat;   the format's name, such as "JPEG"
//   static bool probe(Bytes file);          whether the leading bytes are this format's
//   a constructor that takes a DecoderContext&
class Decoder {
 public:
  virtual ~Decoder() = default;

  // Reads the headers only, and takes no memory that depends on the image's size, which has yet to
  // be checked. The bytes stay valid until the next `open`. Unless `wants_orientation`, it reports
  // an orientation of 1.
  virtual ImageInfo open(const Encoded& encoded, bool wants_orientation) = 0;

  // Starts decoding a window of the open image, which is inside it and not empty. It may be called
  // more than once for an image. A damaged file must be declined whatever the window is, or it
  // would load under one crop and fail under another. That may wait until the last row is read, so
  // a caller reads them all.
  virtual RowReader& rows(Box window) = 0;

  // The rest is optional.

  // Returns a window of the open image with no conversion, as a mask needs it. The same holds as
  // for `rows`, and the values live until the next call.
  virtual StoredValues stored_values(Box) { throw Declined{"no stored values of this format"}; }

  // These two let a lazy image stand for the open file. The first needs only the headers. The
  // second declines the file unless Pillow would decode all of it without an error.
  virtual FileInfo describe() const { throw Declined{"no lazy images of this format"}; }
  virtual void check() { describe(); }

  // Whether it checks `Encoded::checksum` itself. If not, the renderer does so on every read.
  virtual bool verifies_checksum() const { return false; }

  // Converts the open image to a form that is quicker to decode, for the "coefficients" cache.
  // If this returns nothing, that cache keeps the file. The bytes live until the next call.
  virtual Bytes repack() { return {}; }
  // Opens what `repack` gave, which is trusted.
  virtual ImageInfo open_repacked(Bytes) { throw Declined{"unknown cache entry"}; }

  // Returns a seek index of the open image, for a pack to store beside the file.
  virtual std::vector<uint8_t> index_to_store() { return {}; }
};

// One thread's decoders, each made when it is first needed.
class Decoders {
 public:
  explicit Decoders(DecoderContext& context) : context_(context) {}

  // Returns the number of the first decoder whose probe accepts the file.
  static int choose(Bytes file);
  // Whether that is a decoder of the core, and not Pillow.
  static bool has_native(Bytes file);

  Decoder& operator[](int number);

 private:
  DecoderContext& context_;
  std::vector<std::unique_ptr<Decoder>> made_;
};

}  // namespace stoker
