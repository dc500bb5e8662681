#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/block_pool.h"
#include "engine/reader.h"
#include "engine/renderer.h"
#include "masks/labels.h"
#include "masks/shapes.h"

// The fields of a sample that the core makes beside its image: masks and second images.

namespace stoker {

// What a plan does to masks.
struct MaskPlan {
  std::vector<MaskRule> rules;
  std::optional<LabelType> type;  // Without it, a mask keeps its own.
};

// One field of one sample. Whatever it points to must outlive the work on its batch.
struct Field {
  struct Masks {
    const MaskPlan* plan;
    const LabelTable* labels;  // for a file
  };
  struct Shapes {
    const MaskPlan* plan;
    std::vector<int32_t> words;
    size_t count;
    Size image;  // It is empty if the annotations do not say.
  };
  struct Image {
    const Plan* plan;  // Its ops draw as those of the sample's own plan do.
  };

  using Content = std::variant<Masks, Shapes, Image>;

  explicit Field(Content made_from) : content(std::move(made_from)) {}

  Content content;
  // A file is at this path or in these bytes. With neither, the caller will supply it.
  std::string path;
  Span span;
  Bytes file;
  std::span<uint8_t> place;  // The result goes there if it has this very size.

  // The result. It is left undone if it does not fit its image, and Python then turns or refuses
  // it.
  bool is_done = false;
  Size size;
  LabelType type = LabelType::kUint8;  // of masks
  size_t bytes = 0;
  std::shared_ptr<uint8_t[]> own_memory;  // It is null if `place` has the result.
  std::atomic<uint64_t> version = 0;      // It is 0 until the file is read.
};

// Makes the fields of one sample after another, on one thread.
class FieldRenderer {
 public:
  FieldRenderer(Renderer& renderer, BlockPool& memory) : renderer_(renderer), memory_(memory) {}

  // Turns to a sample whose image had the size `image`, and has been rendered with this plan.
  void start(const Plan& plan, SampleKey key, Size image, bool upright);

  void paint_shapes(Field& field);
  // Throws Declined if the file has to go to Pillow.
  void render_file(Field& field, const Encoded& encoded);
  // These two take what has been decoded already.
  void render_labels(Field& field, const MaskView& labels);
  void render_image(Field& field, ImageSource source);

 private:
  const PixelMap& map_for(const MaskPlan& plan);
  void write_labels(Field& field, const MaskView& labels);
  uint8_t* memory_for(Field& field, Size size, size_t bytes);
  uint8_t* memory_for_masks(Field& field, size_t count, LabelType type);

  Renderer& renderer_;
  BlockPool& memory_;
  const Plan* plan_ = nullptr;
  SampleKey key_{};
  Size image_;
  bool upright_ = false;
  const MaskPlan* mapped_plan_ = nullptr;  // All the masks of a sample share one map.
  PixelMap map_;
  // A mask is quick to inflate, so it gets no seek index, and does not count as a miss.
  Counters uncounted_;
  DecoderContext mask_context_{renderer_.kernels(), renderer_.clock(), uncounted_, nullptr};
  Decoders mask_decoders_{mask_context_};
  LabelReader labels_;
  ShapePainter painter_;
};

}  // namespace stoker
