#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/fields.h"
#include "base/geometry.h"
#include "pixels/adjustment.h"

// An op is one transform, such as RandomCrop. It is a struct in this folder that has:
//
//   its parameters, as fields, and STOKER_FIELDS to name them;
//   Traits traits() const;
//   void draw(StepBuilder& steps) const;          draws for one image, and adds the steps to run
//   MaybeSize output_size(MaybeSize input) const; only if it changes the size
//
// ops/table.h lists all ops. docs/core.md shows how to add one.

namespace stoker {

class StepBuilder;

// A size, or nothing if it depends on the image or on the draw.
using MaybeSize = std::optional<Size>;

// What a planner has to know about an op before it has seen an image.
struct Traits {
  bool is_random = false;         // Two draws may give different results.
  bool moves_pixels = false;      // Boxes and masks have to move with the image.
  bool warps = false;             // It moves pixels other than by a crop, pad, resize or flip.
  bool warps_image_only = false;  // No box or mask can follow its warp.
  bool reads_boxes = false;       // Its draw depends on the sample's boxes.
  bool repeats_border = false;    // It pads with the image's own pixels, not with a colour.
  bool erases = false;            // It overwrites rectangles.
  bool works_on_bytes = true;     // It runs before the image is converted to floats.
  bool works_on_floats = false;   // It runs after that, and so after all ops that work on bytes.
  bool needs_batch_slot = false;  // Its result depends on the image's place in the batch.
  const char* remark = "";        // How the result may differ from the original's, for explain().

  // Takes in the traits of an op that this one contains.
  void include(const Traits& inner) {
    is_random |= inner.is_random;
    moves_pixels |= inner.moves_pixels;
    warps |= inner.warps;
    warps_image_only |= inner.warps_image_only;
    reads_boxes |= inner.reads_boxes;
    repeats_border |= inner.repeats_border;
    erases |= inner.erases;
    works_on_bytes |= inner.works_on_bytes;
    works_on_floats |= inner.works_on_floats;
    needs_batch_slot |= inner.needs_batch_slot;
    if (!*remark) remark = inner.remark;
  }
};

// Any op of the table. It cannot be changed, and copies share one value. `make_op` makes one.
class Op {
 public:
  struct Value;

  Op() = default;
  explicit Op(std::shared_ptr<const Value> value) : value_(std::move(value)) {}

  Traits traits() const;
  MaybeSize output_size(MaybeSize input) const;
  void draw(StepBuilder& steps) const;

 private:
  std::shared_ptr<const Value> value_;
};

using Ops = std::vector<Op>;

// The rest of this file has the parameter types that several ops share.

enum class Library { kTimm, kV1, kV2 };
STOKER_ENUM_NAMES(Library, "timm", "v1", "v2")

// The implementation that an op has to match: a library's, for one kind of input.
struct Reference {
  Library library;
  bool tensor;          // It would be given a tensor, not a PIL image.
  bool single_channel;  // It would be given one channel, not RGB.
  STOKER_FIELDS(Reference, library, tensor, single_channel)

  Arithmetic arithmetic() const {
    if (!tensor) return Arithmetic::kPillow;
    return library == Library::kV1 ? Arithmetic::kTensorV1 : Arithmetic::kTensorV2;
  }
};

// The chance that an op is applied. With none, it always is, and it makes no draw.
using Probability = std::optional<double>;

inline bool is_uncertain(Probability probability) {
  return probability && *probability != 0 && *probability != 1;
}

}  // namespace stoker
