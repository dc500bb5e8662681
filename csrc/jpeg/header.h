#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/buffer.h"
#include "base/geometry.h"
#include "codecs/decoder.h"

namespace stoker::jpeg {

// What the application segments say about the colour space and the orientation.
struct Metadata {
  bool jfif = false;
  std::optional<int> adobe_transform;
  Bytes exif;
  int exif_segments = 0;
  Bytes xmp;
  bool has_more_pictures = false;  // It has an MPF segment, so Pillow may open it as an MPO file.

  // Takes in the segment APP<number>. Pillow parses some of these and gives up on a file whose
  // metadata is malformed in certain ways; for all of those this throws Declined.
  void read(int number, Bytes segment);

  // Returns EXIF's number, from 1 (upright) to 8. Throws Declined if Pillow might find another.
  int orientation() const;
};

constexpr int kBlockSide = 8;
constexpr int kBlockSize = 64;
constexpr int kMaxComponents = 3;
constexpr int kMaxMcuBlocks = 10;
constexpr int kMaxCodeLength = 16;

// A Huffman table as the file states it: the number of codes of each length, then their symbols.
struct CodeSpec {
  const uint8_t* counts = nullptr;
  Bytes symbols;
};

struct Component {
  Size blocks;                                 // in one MCU
  std::array<int16_t, kBlockSize> quantisers;  // in zigzag order
  CodeSpec dc;
  CodeSpec ac;

  int block_count() const { return blocks.width * blocks.height; }
};

// One of a progressive JPEG's passes over the picture. It has some bits of some places of a block.
struct Scan {
  int component_count;
  std::array<int, kMaxComponents> components;
  std::array<CodeSpec, kMaxComponents> codes;  // for each of those
  Range places;
  int low_bit;
  bool refines;  // It adds that one bit to what earlier scans had.
  int restart_interval;
  Bytes coded;

  // The most bits that a value may have.
  int max_size() const { return places.begin == 0 ? 15 : refines ? 1 : 14 - low_bit; }
};

// A JPEG of a kind that this decoder takes. It points into the file's bytes.
// An MCU is the unit in which the scan interleaves the components: 8 or 16 pixels a side.
struct Header {
  Size size;
  int component_count = 0;
  std::array<Component, kMaxComponents> components;
  int restart_interval = 0;  // in MCUs; 0 for none
  Bytes scan;                // from the first coded byte to the end of the file
  std::vector<Scan> scans;   // if it is progressive

  Metadata metadata;

  Size mcu_size;  // in pixels
  Size mcus;      // in the image
  int mcu_blocks = 0;
  std::array<uint8_t, kMaxMcuBlocks> block_component{};

  bool is_progressive() const { return !scans.empty(); }

  // Returns the number of a component's first block among the blocks of an MCU.
  int first_block_of(int component) const {
    int first = 0;
    for (int c = 0; c < component; ++c) first += components[c].block_count();
    return first;
  }

  // Returns how many MCUs of a sequential file, from this one on, come before a restart marker.
  int mcus_before_restart(int mcu) const {
    return restart_interval ? restart_interval - mcu % restart_interval : INT32_MAX;
  }

  // Sets the last four fields from the size and the components.
  void lay_out_mcus();
};

// Throws Declined unless Pillow and libjpeg would both read these headers as we do.
Header parse_header(Bytes file);

}  // namespace stoker::jpeg
