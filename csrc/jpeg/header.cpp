#include "jpeg/header.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "jpeg/cursor.h"
#include "jpeg/scan_data.h"

namespace stoker::jpeg {

// Checks that the scans of a progressive JPEG give each bit of each coefficient once, in order.
class Progression {
 public:
  Progression() {
    for (auto& places : lowest_) places.fill(kUnseen);
  }

  void add(const Scan& scan) {
    const Range places = scan.places;
    require(places.size() > 0 && places.end <= kBlockSize && scan.low_bit <= kMaxLowBit);
    require(places.begin == 0 ? places.end == 1 : scan.component_count == 1);
    for (int i = 0; i < scan.component_count; ++i) {
      auto& lowest = lowest_[scan.components[i]];
      require(places.begin == 0 || lowest[0] != kUnseen);
      for (int place = places.begin; place < places.end; ++place) {
        require(lowest[place] == (scan.refines ? scan.low_bit + 1 : kUnseen));
        lowest[place] = static_cast<int8_t>(scan.low_bit);
      }
    }
  }

  // libjpeg smooths the blocks of a picture that lacks some bits.
  void check_complete(int components) const {
    for (int c = 0; c < components; ++c) {
      if (std::ranges::count(lowest_[c], 0) < kBlockSize)
        throw Declined{"incomplete progressive JPEG"};
    }
  }

 private:
  static constexpr int8_t kUnseen = -1;
  static constexpr int kMaxLowBit = 13;

  static void require(bool condition) {
    if (!condition) throw Declined{"progressive JPEG with its scans out of order"};
  }

  std::array<std::array<int8_t, kBlockSize>, kMaxComponents> lowest_;  // bit so far, by place
};

namespace {

enum Marker {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,
  kProgressiveFrame = 0xC2,
  kHuffmanTables = 0xC4,
  kLastFrameKind = 0xCF,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantisationTables = 0xDB,
  kRestartInterval = 0xDD,
  kFirstApplication = 0xE0,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

constexpr int kTableSlots = 4;
constexpr int kMaxSide = 65500;   // libjpeg's limit
constexpr size_t kMaxScans = 64;  // Encoders write about ten.

void require(bool condition, const char* reason = "damaged JPEG header") {
  if (!condition) throw Declined{reason};
}

class Parser {
 public:
  Header parse(Cursor file) {
    require(file.skip("\xFF\xD8"), "not a JPEG");
    int marker;
    while ((marker = next_marker(file)) != kStartOfScan) read_segment(marker, next_segment(file));
    const Cursor scan_header = next_segment(file);
    header_.scan = file.rest();
    finish_frame();
    progressive_ ? read_scans(scan_header, file) : read_only_scan(scan_header);
    return std::move(header_);
  }

 private:
  static Cursor next_segment(Cursor& file) {
    const int length = file.word();
    require(length >= 2);
    return Cursor(file.take(length - 2));
  }

  static int next_marker(Cursor& file) {
    require(file.byte() == 0xFF);
    int marker = file.byte();
    while (marker == 0xFF) marker = file.byte();
    return marker;
  }

  void read_segment(int marker, Cursor segment) {
    if (marker == kBaselineFrame || marker == kExtendedFrame || marker == kProgressiveFrame) {
      progressive_ = marker == kProgressiveFrame;
      read_frame(segment);
    } else if (marker == kHuffmanTables) {
      while (!segment.empty()) read_huffman_table(segment);
    } else if (marker == kQuantisationTables) {
      while (!segment.empty()) read_quantisation_table(segment);
    } else if (marker == kRestartInterval) {
      header_.restart_interval = segment.word();
      require(segment.empty());
    } else if (marker >= kFirstApplication && marker <= kLastApplication) {
      header_.metadata.read(marker - kFirstApplication, segment.rest());
    } else {
      require(marker < kBaselineFrame || marker > kLastFrameKind, "arithmetic or lossless JPEG");
      require(marker == kComment);
    }
  }

  void read_frame(Cursor segment) {
    require(header_.component_count == 0);
    require(segment.byte() == 8, "JPEG of more than 8 bits");
    const int height = segment.word(), width = segment.word();
    require(std::min(width, height) > 0 && std::max(width, height) <= kMaxSide);
    header_.size = {width, height};
    const int count = header_.component_count = segment.byte();
    require(count != 4, "CMYK JPEG");
    require(count == 1 || count == 3);
    for (int c = 0; c < count; ++c) {
      ids_[c] = segment.byte();
      const int sampling = segment.byte();
      const Size blocks = header_.components[c].blocks = {sampling >> 4, sampling & 15};
      require(blocks.width >= 1 && blocks.width <= 4 && blocks.height >= 1 && blocks.height <= 4);
      quantiser_slots_[c] = segment.byte();
    }
    require(segment.empty());
  }

  void read_huffman_table(Cursor& segment) {
    const int id = segment.byte(), kind = id >> 4, slot = id & 15;
    require(kind <= 1 && slot < kTableSlots);
    const Bytes counts = segment.take(kMaxCodeLength);
    const int total = std::accumulate(counts.begin(), counts.end(), 0);
    require(total <= 256);
    CodeSpec& code = kind == 0 ? dc_codes_[slot] : ac_codes_[slot];
    code = {counts.data(), segment.take(total)};
  }

  void read_quantisation_table(Cursor& segment) {
    const int id = segment.byte(), wide = id >> 4, slot = id & 15;
    require(wide <= 1 && slot < kTableSlots);
    for (int16_t& value : quantisers_[slot].emplace()) {
      value = static_cast<int16_t>(wide ? segment.word() : segment.byte());
    }
  }

  void finish_frame() {
    require(header_.component_count != 0);
    for (int c = 0; c < header_.component_count; ++c) {
      require(std::count(ids_, ids_ + c, ids_[c]) == 0);
      require(quantiser_slots_[c] < kTableSlots && quantisers_[quantiser_slots_[c]].has_value());
      header_.components[c].quantisers = *quantisers_[quantiser_slots_[c]];
    }
    check_colour_space();
    if (header_.component_count == 1) {
      // A lone component is not interleaved, whatever its factors say.
      header_.components[0].blocks = {1, 1};
    } else {
      check_subsampling();
    }
    header_.lay_out_mcus();
  }

  static CodeSpec code_in(const CodeSpec (&codes)[kTableSlots], int slot) {
    require(slot < kTableSlots);
    require(codes[slot].counts, "JPEG without Huffman tables");
    return codes[slot];
  }

  void read_only_scan(Cursor segment) {
    require(segment.byte() == header_.component_count, "JPEG with a scan for each component");
    for (int c = 0; c < header_.component_count; ++c) {
      require(segment.byte() == ids_[c]);
      const int slots = segment.byte();
      header_.components[c].dc = code_in(dc_codes_, slots >> 4);
      header_.components[c].ac = code_in(ac_codes_, slots & 15);
    }
    const int first = segment.byte(), last = segment.byte(), approximation = segment.byte();
    require(first == 0 && last == kBlockSize - 1 && approximation == 0 && segment.empty());
  }

  void read_scans(Cursor first_header, Cursor file) {
    Progression progression;
    read_scan(first_header, file, progression);
    for (int marker; (marker = next_marker(file)) != kEndOfImage;) {
      if (marker == kStartOfScan) {
        read_scan(next_segment(file), file, progression);
      } else {
        require(marker == kHuffmanTables || marker == kRestartInterval || marker == kComment);
        read_segment(marker, next_segment(file));
      }
    }
    progression.check_complete(header_.component_count);
  }

  void read_scan(Cursor segment, Cursor& file, Progression& progression) {
    require(header_.scans.size() < kMaxScans, "JPEG of over 64 scans");
    Scan& scan = header_.scans.emplace_back();
    const int count = scan.component_count = segment.byte();
    require(count >= 1 && count <= header_.component_count);
    int slots[kMaxComponents];
    for (int i = 0, c = 0; i < count; ++i, ++c) {
      const int id = segment.byte();
      while (c < header_.component_count && ids_[c] != id) ++c;
      require((scan.components[i] = c) < header_.component_count);
      slots[i] = segment.byte();
    }
    const int first = segment.byte(), last = segment.byte(), bits = segment.byte();
    scan.places = {first, last + 1};
    scan.low_bit = bits & 15;
    scan.refines = bits >> 4 != 0;
    require(segment.empty() && (!scan.refines || bits >> 4 == scan.low_bit + 1));
    progression.add(scan);
    for (int i = 0; i < count && (first > 0 || !scan.refines); ++i)
      scan.codes[i] = first ? code_in(ac_codes_, slots[i] & 15) : code_in(dc_codes_, slots[i] >> 4);
    scan.restart_interval = header_.restart_interval;
    scan.coded = file.take(coded_length(file.rest()));
  }

  // libjpeg's guess: JFIF means YCbCr; failing that Adobe's flag decides; failing that, the names.
  void check_colour_space() const {
    if (header_.component_count == 1 || header_.metadata.jfif) return;
    const bool named_rgb = ids_[0] == 'R' && ids_[1] == 'G' && ids_[2] == 'B';
    require(header_.metadata.adobe_transform.value_or(named_rgb ? 0 : 1) == 1, "RGB-coded JPEG");
  }

  void check_subsampling() const {
    const auto& [y, cb, cr] = header_.components;
    require(y.blocks.width <= 2 && y.blocks.height <= 2 && cb.blocks == cr.blocks &&
                cb.blocks.width <= y.blocks.width && cb.blocks.height <= y.blocks.height,
            "unusual chroma subsampling");
    // libjpeg upsamples two chroma columns or fewer by another rule.
    require(cb.blocks.width == y.blocks.width || header_.size.width > 4, "very narrow JPEG");
  }

  Header header_;
  bool progressive_ = false;
  int ids_[kMaxComponents] = {};
  int quantiser_slots_[kMaxComponents] = {};
  CodeSpec dc_codes_[kTableSlots];
  CodeSpec ac_codes_[kTableSlots];
  std::optional<std::array<int16_t, kBlockSize>> quantisers_[kTableSlots];
};

}  // namespace

void Header::lay_out_mcus() {
  mcu_size = {components[0].blocks.width * kBlockSide, components[0].blocks.height * kBlockSide};
  mcus = {divide_up(size.width, mcu_size.width), divide_up(size.height, mcu_size.height)};
  require(first_block_of(component_count) <= kMaxMcuBlocks);
  mcu_blocks = 0;
  for (int c = 0; c < component_count; ++c) {
    for (int i = 0; i < components[c].block_count(); ++i)
      block_component[mcu_blocks++] = static_cast<uint8_t>(c);
  }
}

Header parse_header(Bytes file) { return Parser().parse(Cursor(file)); }

}  // namespace stoker::jpeg
