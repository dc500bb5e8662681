#include "png/chunks.h"

#include <algorithm>
#include <atomic>

#include "base/crc32.h"
#include "jpeg/header.h"

namespace stoker::png {
namespace {

constexpr char kDamaged[] = "damaged PNG chunk";
constexpr char kUnusual[] = "unusual PNG chunk";
constexpr char kTooMuchText[] = "PNG with too much or damaged text";

constexpr size_t kMostText = 1 << 20;  // It is also Pillow's default for one chunk.
constexpr uint32_t kLongestSide = 1 << 24;

std::atomic<size_t> text_limit = kMostText;

void require(bool condition, const char* reason) {
  if (!condition) throw Declined{reason};
}

uint32_t big_endian(const uint8_t* at) {
  return uint32_t{at[0]} << 24 | at[1] << 16 | at[2] << 8 | at[3];
}

std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Removes a string and the zero that ends it from the start of `rest`, and returns the string.
std::string_view take_string(Bytes& rest) {
  const size_t length = as_text(rest).find('\0');
  require(length != std::string_view::npos, kUnusual);
  const std::string_view taken = as_text(rest.first(length));
  rest = rest.subspan(length + 1);
  return taken;
}

class ChunkReader {
 public:
  ChunkReader(Inflater& inflater, Buffer<uint8_t>& scratch)
      : inflater_(inflater), scratch_(scratch) {}

  Chunks read(Bytes file) {
    constexpr size_t kFrame = 12;  // A length, a type and a checksum surround each chunk's data.
    for (Bytes rest = file.subspan(kSignature.size());;) {
      require(rest.size() >= kFrame && big_endian(rest.data()) <= rest.size() - kFrame,
              "truncated PNG");
      const size_t length = big_endian(rest.data());
      const std::string_view type = as_text(rest.subspan(4, 4));
      require((type == "IHDR") == (chunks_.depth == 0), kDamaged);
      if (type == "IEND") break;
      if (type == "IDAT") {
        require(!chunks_.has_late_chunks, kUnusual);
        chunks_.data.push_back(rest.subspan(8, length));
      } else {
        // Pillow verifies the checksums of the chunks before the image, and no others.
        chunks_.has_late_chunks = !chunks_.data.empty();
        require(chunks_.has_late_chunks ||
                    crc32(rest.subspan(4, 4 + length)) == big_endian(&rest[8 + length]),
                kDamaged);
        read_chunk(type, rest.subspan(8, length));
      }
      rest = rest.subspan(kFrame + length);
    }
    require(!chunks_.data.empty() && (chunks_.colour != kPalette || !chunks_.palette.empty()),
            kDamaged);
    return std::move(chunks_);
  }

 private:
  void read_chunk(std::string_view type, Bytes data) {
    // Pillow parses these, and fails on some other lengths.
    constexpr std::pair<std::string_view, size_t> kLengths[] = {
        {"IHDR", 13}, {"gAMA", 4}, {"cHRM", 32}, {"sRGB", 1}, {"pHYs", 9}};
    for (const auto& [known, length] : kLengths)
      require(type != known || data.size() == length, kDamaged);
    require(type != "acTL" && type != "fcTL" && type != "fdAT", "animated PNG");

    if (type == "IHDR") {
      read_header(data);
    } else if (type == "PLTE") {
      require(!chunks_.has_late_chunks && chunks_.palette.empty(), kUnusual);
      require(!data.empty() && data.size() % kRgb == 0 && data.size() <= 256 * kRgb, kDamaged);
      chunks_.palette = data;
    } else if (type == "tRNS") {
      check_transparency(data);
    } else if (type == "eXIf") {
      chunks_.has_unusual_metadata |= data.empty() || !chunks_.exif.empty();
      chunks_.exif = data;
    } else if (type == "tEXt" || type == "zTXt" || type == "iTXt" || type == "iCCP") {
      read_text(type, data);
    } else {
      // A chunk that may be ignored has a name of four letters, and the first is a small one.
      const auto is_small = [](char letter) { return letter >= 'a' && letter <= 'z'; };
      const auto is_letter = [&](char letter) { return is_small(letter | 0x20); };
      require(is_small(type[0]) && std::ranges::all_of(type, is_letter), kUnusual);
    }
  }

  void read_header(Bytes data) {
    const uint32_t width = big_endian(&data[0]), height = big_endian(&data[4]);
    const int depth = data[8], colour = data[9];
    require(width > 0 && height > 0 && data[10] == 0 && data[11] == 0 && data[12] <= 1, kDamaged);
    require(std::max(width, height) <= kLongestSide, "PNG with a very long side");
    const bool has_one_sample = colour == kGrey || colour == kPalette;
    require(has_one_sample || colour == kColour || colour == kGreyAlpha || colour == kColourAlpha,
            kDamaged);
    require(depth != 16 || colour == kGrey, "16-bit PNG");
    require(
        depth == 8 || depth == 16 || (has_one_sample && (depth == 1 || depth == 2 || depth == 4)),
        kDamaged);
    chunks_.size = {int(width), int(height)};
    chunks_.depth = depth;
    chunks_.colour = ColourType(colour);
    chunks_.interlaced = data[12];
  }

  // Transparency changes no pixel of `convert("RGB")`, but a malformed chunk makes it fail.
  void check_transparency(Bytes data) const {
    const bool fits = chunks_.colour == kPalette ? data.size() <= chunks_.palette.size() / kRgb
                                                 : std::ssize(data) == 2 * chunks_.samples();
    require(fits && !chunks_.has_late_chunks, kUnusual);
  }

  // A colour profile is laid out as compressed text is.
  void read_text(std::string_view type, Bytes data) {
    const std::string_view key = take_string(data);
    bool is_compressed = type != "tEXt";
    if (type == "iTXt") {
      require(data.size() >= 2 && data[1] == 0, kUnusual);
      is_compressed = data[0];
      data = data.subspan(2);
      take_string(data);  // The language.
      take_string(data);  // The key in that language.
    } else if (is_compressed) {
      require(!data.empty() && data[0] == 0, kUnusual);
      data = data.subspan(1);
    }
    std::optional<size_t> bytes = data.size();
    if (is_compressed)
      bytes = inflater_.inflate(Inflater::kZlib, data, {scratch_.reserve(text_room_), text_room_});
    require(bytes && *bytes < text_room_, kTooMuchText);
    text_room_ -= *bytes;
    if (type != "iCCP") note_key(key, type == "iTXt" && !is_compressed ? data : Bytes());
  }

  // Pillow keeps text in the same dict as the facts that it decodes by, so some keys have effects.
  // `text` is empty unless it is uncompressed UTF-8.
  void note_key(std::string_view key, Bytes text) {
    require(key != "interlace" && key != "bbox" && key != "transparency" && key != "default_image",
            kUnusual);
    if (key == "XML:com.adobe.xmp") {
      chunks_.has_unusual_metadata |= text.empty() || !chunks_.xmp.empty();
      chunks_.xmp = text;
    }
    chunks_.has_unusual_metadata |= key == "exif" || key == "xmp" || key == "Raw profile type exif";
  }

  Inflater& inflater_;
  Buffer<uint8_t>& scratch_;
  Chunks chunks_;
  size_t text_room_ = text_limit;
};

}  // namespace

const char* Chunks::mode() const {
  if (colour == kGrey) return depth == 1 ? "1" : depth == 16 ? "I;16" : "L";
  return colour == kPalette     ? "P"
         : colour == kColour    ? "RGB"
         : colour == kGreyAlpha ? "LA"
                                : "RGBA";
}

int Chunks::orientation() const {
  jpeg::Metadata metadata;
  metadata.exif = exif;
  metadata.exif_segments = !exif.empty();
  metadata.xmp = xmp;
  try {
    if (!has_unusual_metadata) return metadata.orientation();
  } catch (const Declined&) {  // Its reason may speak of JPEG.
  }
  throw Declined{"unusual EXIF or XMP data"};
}

Chunks read_chunks(Bytes file, Inflater& inflater, Buffer<uint8_t>& scratch) {
  return ChunkReader(inflater, scratch).read(file);
}

void set_text_limit(size_t bytes) { text_limit = std::min(bytes, kMostText); }

}  // namespace stoker::png
