#pragma once

#include "jpeg/bands.h"
#include "jpeg/seek_index.h"

namespace stoker::jpeg {

// Bands that are decoded from a file, from the checkpoints of its index on.
class IndexedBands : public Bands {
 public:
  IndexedBands(const Header& header, const Kernels& kernels, SeekIndex& index)
      : Bands(header, kernels), index_(index) {}

  // After the header has changed. Both throw Declined at a file that is not sound.
  virtual void prepare() = 0;
  // Fills in the index, once that has been laid out, by going through the whole file.
  virtual void build_index() = 0;

 protected:
  ~IndexedBands() = default;

  SeekIndex& index_;
};

}  // namespace stoker::jpeg
