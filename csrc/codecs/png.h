#pragma once

#include "codecs/decoder.h"
#include "png/scanlines.h"

namespace stoker {

// Decodes still PNG files of up to 8 bits a sample with the parts in png/.
//
// How 16 bits become 8 depends on the values and on the user's `value_range`, and is left to
// _codecs/wide.py. Of such files this gives only the stored values of grey ones.
class PngDecoder final : public Decoder, private RowReader {
 public:
  static constexpr const char* kFormat = "PNG";
  static bool probe(Bytes file) { return starts_with(file, png::kSignature); }

  explicit PngDecoder(DecoderContext& context) : context_(context), lines_(context, inflater_) {}

  ImageInfo open(const Encoded& encoded, bool wants_orientation) override {
    if (!Inflater::is_available()) throw Declined{"the deflate package does not export libdeflate"};
    context_.clock.enter(kTables);
    chunks_ = png::read_chunks(encoded.file, inflater_, unpacked_);
    lines_.open(encoded, chunks_);
    return {chunks_.size, channels(), wants_orientation ? chunks_.orientation() : 1};
  }

  RowReader& rows(Box window) override {
    if (chunks_.depth == 16) throw Declined{"16-bit PNG"};
    window_ = samples(window, 255);
    window_.channels = channels();  // This drops alpha.
    next_row_ = 0;
    if (chunks_.colour == png::kPalette) {
      window_.channel_stride = 0;
      colours_ = {};  // Pillow shows an index beyond the palette as black.
      for (size_t i = 0; i < chunks_.palette.size(); ++i)
        colours_[i % kRgb][i / kRgb] = chunks_.palette[i];
    }
    return *this;
  }

  StoredValues stored_values(Box window) override {
    return {samples(window, chunks_.depth == 1 ? 1 : 255), chunks_.depth == 16 ? 2 : 1,
            chunks_.mode()};
  }

  FileInfo describe() const override {
    const bool has_metadata =
        !chunks_.exif.empty() || !chunks_.xmp.empty() || chunks_.has_unusual_metadata;
    FileInfo info{chunks_.size, channels(), has_metadata, 0, kFormat, chunks_.has_late_chunks};
    try {
      info.orientation = chunks_.orientation();
    } catch (const Declined&) {
    }
    return info;
  }

  void check() override { lines_.check(); }

  bool verifies_checksum() const override { return true; }

 private:
  int channels() const override {
    return chunks_.colour == png::kGrey || chunks_.colour == png::kGreyAlpha ? 1 : kRgb;
  }

  void read(Image rows) override {
    context_.clock.enter(kColour);
    context_.kernels.read_pixels(window_, 0, next_row_, rows);
    if (chunks_.colour == png::kPalette) context_.kernels.map_levels(colours_, rows);
    next_row_ += rows.size.height;
  }

  // Returns the samples of a window, each in a byte or in a native word. Grey levels of under 8
  // bits are stretched to run from 0 to `white`.
  PixelView samples(Box window, int white) {
    const png::FilteredRows rows = lines_.first_rows(window.y.end);
    context_.clock.enter(kColour);
    const Size size = window.size();
    const int depth = chunks_.depth, count = chunks_.samples();
    if (depth == 8) {
      unpacked_.reserve(0);  // This frees it if an earlier file has made it large.
      const uint8_t* const first = rows.data(window.y.begin) + window.x.begin * count;
      return {first, size, count, rows.stride(), count, 1};
    }
    const int item = depth == 16 ? 2 : 1;
    const int scale = chunks_.colour == png::kPalette ? 1 : white / ((1 << depth) - 1);
    const ptrdiff_t stride = size.width * item;
    uint8_t* const start = unpacked_.reserve(stride * size.height);
    for (int y = 0; y < size.height; ++y) {
      const uint8_t* const __restrict from = rows.data(window.y.begin + y);
      uint8_t* const __restrict to = start + y * stride;
      for (ptrdiff_t i = 0, x = window.x.begin; i < size.width; ++i, ++x) {
        if (depth == 16) {
          const uint16_t value = from[2 * x] << 8 | from[2 * x + 1];
          std::memcpy(to + 2 * i, &value, sizeof value);
        } else {
          to[i] = png::packed_sample(from, x, depth) * scale;
        }
      }
    }
    return {start, size, 1, stride, item, item};
  }

  DecoderContext& context_;
  Inflater inflater_;
  png::Chunks chunks_;
  png::Scanlines lines_;
  Buffer<uint8_t> unpacked_;
  PixelView window_{};
  int next_row_ = 0;
  LevelMap colours_{};
};

}  // namespace stoker
