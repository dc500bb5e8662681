#pragma once

#include <vector>

#include "base/inflater.h"
#include "codecs/decoder.h"

namespace stoker::png {

inline constexpr std::string_view kSignature = "\x89PNG\r\n\x1A\n";

enum ColourType { kGrey = 0, kColour = 2, kPalette = 3, kGreyAlpha = 4, kColourAlpha = 6 };

// What a PNG file's chunks say. The spans point into the file.
struct Chunks {
  Size size;
  int depth = 0;  // The bits in a sample.
  ColourType colour = kGrey;
  bool interlaced = false;
  Bytes palette;            // Red, green and blue for each entry.
  std::vector<Bytes> data;  // The parts of the compressed image.

  Bytes exif, xmp;
  bool has_unusual_metadata = false;  // It has EXIF or XMP data that only Pillow can read.
  bool has_late_chunks = false;       // Chunks other than the last one follow the image.

  int samples() const { return colour == kPalette ? 1 : 1 + (colour & 2) + (colour >> 2); }
  size_t row_bytes(int width) const {
    return divide_up<size_t>(size_t(width) * samples() * depth, 8);
  }

  // Returns the name of the mode in which Pillow opens the file.
  const char* mode() const;
  // Returns EXIF's number, from 1 (upright) to 8. Throws Declined if Pillow might find another.
  int orientation() const;
};

// Reads all the chunks of a file, other than the contents of the image's. Throws Declined unless
// Pillow would accept them as a still picture of at most 32 bits a pixel.
Chunks read_chunks(Bytes file, Inflater& inflater, Buffer<uint8_t>& scratch);

// Pillow refuses a file with too much text, by limits that a program can change. A file is declined
// once its text and its colour profile together take this many bytes. It applies to the process.
void set_text_limit(size_t bytes);

}  // namespace stoker::png
