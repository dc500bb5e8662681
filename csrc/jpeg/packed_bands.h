#pragma once

#include "jpeg/bands.h"

namespace stoker::jpeg {

// Bands from what a Packer has written, which is trusted.
class PackedBands final : public Bands {
 public:
  explicit PackedBands(const Kernels& kernels) : Bands(own_header_, kernels) {}

  // Returns the EXIF orientation.
  int read(Bytes packed);

 private:
  Range widened(Range wanted) const override;
  void fill(Range rows) override;

  Bytes tiles_of(int row) const;

  Header own_header_;
  Bytes packed_;
};

}  // namespace stoker::jpeg
