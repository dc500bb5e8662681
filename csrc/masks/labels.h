#pragma once

#include <optional>
#include <vector>

#include "codecs/decoder.h"
#include "masks/mask.h"

namespace stoker {

// Maps what a mask file stores to labels. _codecs/masks.py has the same rules, for Pillow.
struct LabelTable {
  std::vector<int32_t> keys;  // They are sorted. A colour is 0xRRGGBB.
  std::vector<int32_t> labels;
  bool has_colours = false;
  std::optional<int32_t> others;  // The label of anything else.
  bool keeps_others = true;       // With neither, any other value is an error.
  bool fits_bytes = true;         // Every label does, leaving aside values that are kept.

  // Throws Declined for a value that is an error, since Python words those.
  int32_t label_of(int32_t key) const;
};

// Gets the labels out of mask files, for one thread.
class LabelReader {
 public:
  // Returns uint8 or int32 labels that cover `window`, of the file that `decoder` has open. They
  // live until the next use of either. A bad value is declined wherever in the mask it lies.
  MaskView read(Decoder& decoder, Size size, Box window, const LabelTable& table);

 private:
  MaskView read_colours(Decoder& decoder, Size size, const LabelTable& table);
  template <class KeyAt>
  MaskView looked_up(Box window, const LabelTable& table, bool fits_bytes, KeyAt key_at);

  Buffer<uint8_t> colours_, labels_;
};

}  // namespace stoker
