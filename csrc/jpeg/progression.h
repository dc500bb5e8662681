#pragma once

#include <algorithm>
#include <array>

#include "jpeg/header.h"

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

}  // namespace stoker::jpeg
