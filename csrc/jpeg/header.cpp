#include "jpeg/header.h"

#include <numeric>
#include <optional>

#include "jpeg/cursor.h"

namespace stoker::jpeg {
namespace {

enum Marker {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,
  kProgressiveFrame = 0xC2,
  kHuffmanTables = 0xC4,
  kLastFrameKind = 0xCF,
  kStartOfScan = 0xDA,
  kQuantisationTables = 0xDB,
  kRestartInterval = 0xDD,
  kFirstApplication = 0xE0,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

constexpr int kTableSlots = 4;
constexpr int kMaxSide = 65500;  // libjpeg's limit

void require(bool condition, const char* reason = "damaged JPEG header") {
  if (!condition) throw Declined{reason};
}

class Parser {
 public:
  Header parse(Cursor file) {
    require(file.skip("\xFF\xD8"), "not a JPEG");
    for (;;) {
      const int marker = next_marker(file);
      const int length = file.word();
      require(length >= 2);
      Cursor segment(file.take(length - 2));
      if (marker != kStartOfScan) {
        read_segment(marker, segment);
        continue;
      }
      read_scan_header(segment);
      header_.scan = file.rest();
      check_colour_space();
      lay_out_mcus();
      return header_;
    }
  }

 private:
  static int next_marker(Cursor& file) {
    require(file.byte() == 0xFF);
    int marker = file.byte();
    while (marker == 0xFF) marker = file.byte();
    return marker;
  }

  void read_segment(int marker, Cursor segment) {
    if (marker == kBaselineFrame || marker == kExtendedFrame) {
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
      require(marker != kProgressiveFrame, "progressive JPEG");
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

  void read_scan_header(Cursor segment) {
    require(header_.component_count != 0);
    require(segment.byte() == header_.component_count, "JPEG with a scan for each component");
    for (int c = 0; c < header_.component_count; ++c) {
      require(segment.byte() == ids_[c] && std::count(ids_, ids_ + c, ids_[c]) == 0);
      const int slots = segment.byte(), dc = slots >> 4, ac = slots & 15;
      require(dc < kTableSlots && ac < kTableSlots && quantiser_slots_[c] < kTableSlots);
      require(dc_codes_[dc].counts && ac_codes_[ac].counts, "JPEG without Huffman tables");
      require(quantisers_[quantiser_slots_[c]].has_value());
      Component& component = header_.components[c];
      component.dc = dc_codes_[dc];
      component.ac = ac_codes_[ac];
      component.quantisers = *quantisers_[quantiser_slots_[c]];
    }
    const int first = segment.byte(), last = segment.byte(), approximation = segment.byte();
    require(first == 0 && last == kBlockSize - 1 && approximation == 0 && segment.empty());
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

  void lay_out_mcus() {
    Size& luma = header_.components[0].blocks;
    if (header_.component_count == 1) {
      luma = {1, 1};  // A lone component is not interleaved, whatever its factors say.
    } else {
      check_subsampling();
    }
    const Size mcu = header_.mcu_size = {luma.width * kBlockSide, luma.height * kBlockSide};
    header_.mcus = {divide_up(header_.size.width, mcu.width),
                    divide_up(header_.size.height, mcu.height)};
    for (int c = 0; c < header_.component_count; ++c) {
      for (int i = 0; i < header_.components[c].block_count(); ++i) {
        require(header_.mcu_blocks < kMaxMcuBlocks);
        header_.block_component[header_.mcu_blocks++] = static_cast<uint8_t>(c);
      }
    }
  }

  Header header_;
  int ids_[kMaxComponents] = {};
  int quantiser_slots_[kMaxComponents] = {};
  CodeSpec dc_codes_[kTableSlots];
  CodeSpec ac_codes_[kTableSlots];
  std::optional<std::array<int16_t, kBlockSize>> quantisers_[kTableSlots];
};

}  // namespace

Header parse_header(Bytes file) { return Parser().parse(Cursor(file)); }

}  // namespace stoker::jpeg
