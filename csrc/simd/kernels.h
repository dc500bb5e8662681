#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/buffer.h"
#include "base/digest.h"
#include "pixels/adjustment.h"
#include "pixels/image.h"

namespace stoker {

class Taps;
struct BlurScratch;
struct BoxFilter;
struct Convolution;
struct FinishedImage;
struct OutputFormat;
struct PaddedCrop;
struct ResizeAxis;
struct Warp;
enum class Filter;
enum class ItemType;
enum class Resampling;

namespace jpeg {
struct BlockPairs;
struct Header;
struct McuRow;
struct ScanReader;
struct Streams;
struct StuffedBytes;
struct Unstuffed;
}  // namespace jpeg

// The hot loops that the decoders and the ops share. They are compiled once for each instruction
// set from the *-inl.h files, where they are described. Every set gives the same bytes. An op can
// also keep a kernel in its own file: see simd/vectorised.h.
struct Kernels {
  const char* name;
  int vector_bytes;
  int strip_rows;  // How many rows resample_columns takes at once.

  Digest (*digest)(Bytes);

  jpeg::Unstuffed (*unstuff)(Bytes coded, size_t wanted, uint8_t* to, jpeg::StuffedBytes*);
  uint32_t (*step_streams)(jpeg::Streams&);
  void (*decode_scan_row)(const jpeg::Header&, jpeg::ScanReader&, jpeg::McuRow);
  void (*unpack_blocks)(const uint8_t* tile, int tile_blocks, int count, Bytes following,
                        int16_t* to);
  bool (*inverse_dct)(const jpeg::BlockPairs&, const int16_t* quantisers, ptrdiff_t stride);
  void (*upsample_across)(const uint8_t* near, const uint8_t* far, int count, uint8_t* to);
  void (*upsample_down)(const uint8_t* near, const uint8_t* far, bool lower, int count,
                        uint8_t* to);
  void (*ycc_to_rgb)(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, Image row);

  void (*compute_taps)(Filter, Resampling, const ResizeAxis&, Range window, Taps&);
  void (*resample_rows)(Image from, const Taps&, Image to);
  void (*resample_columns)(Image from, const Taps&, Image to, Buffer<uint8_t>& scratch);
  void (*mirror)(Image from, Image to);
  void (*transpose_image)(Image from, Image to);
  void (*crop_padded)(Image from, const PaddedCrop&, Image to);
  void (*read_pixels)(const PixelView&, int left, int top, Image to);

  void (*map_levels)(const LevelMap&, Image);
  Range (*levels_used)(Image, int channel);
  uint64_t (*sum_grey)(Image);
  void (*saturate)(double factor, Arithmetic, Image);
  void (*sharpen)(Image from, double factor, Arithmetic, Image to);
  void (*turn_hue)(double turns, Arithmetic, Image);

  void (*box_blur)(BoxFilter, Image, BlurScratch&);
  void (*convolve)(Image from, const Convolution&, BlurScratch&, Image to);

  void (*warp_rows)(Image from, const Warp&, Image to);
  void (*warp_squares)(Image from, const Warp&, Buffer<uint32_t>& scratch, Image to);
  void (*warp_as_tensor)(Image from, const Warp&, Image to);

  void (*write_output)(FinishedImage from, const OutputFormat&, void* to);
  void (*normalize_floats)(const float* from, size_t pixels, bool channels_last,
                           std::span<const float> mean, std::span<const float> deviation,
                           float* to);
  void (*normal_noise)(uint64_t key, uint32_t first, int count, float* to);
  void (*mix_items)(ItemType, const void* partner, double share, size_t count, void* image);
};

// Returns the instruction sets that this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is one of those.
const Kernels& kernels_for(std::string_view name);

}  // namespace stoker
