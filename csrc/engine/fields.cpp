#include "engine/fields.h"

namespace stoker {
namespace {

// Python checks this itself for masks in memory, whose real type it knows.
bool holds_fills(const MaskPlan& plan, LabelType type) {
  const auto is_byte = [](MaskRule rule) { return rule.fill >= 0 && rule.fill <= UINT8_MAX; };
  return type != LabelType::kUint8 || std::ranges::all_of(plan.rules, is_byte);
}

}  // namespace

void FieldRenderer::start(const Plan& plan, SampleKey key, Size image, bool upright) {
  plan_ = &plan;
  key_ = key;
  image_ = image;
  upright_ = upright;
  mapped_plan_ = nullptr;
  renderer_.cache().cancel();  // The sample's record is for its first image.
}

const PixelMap& FieldRenderer::map_for(const MaskPlan& plan) {
  if (mapped_plan_ != &plan) map_.build(draw_moves(*plan_, key_, image_), plan.rules, image_);
  mapped_plan_ = &plan;
  return map_;
}

uint8_t* FieldRenderer::memory_for(Field& field, Size size, size_t bytes) {
  field.size = size;
  field.bytes = bytes;
  if (bytes == field.place.size()) return field.place.data();
  field.own_memory = memory_.allocate(bytes);
  return field.own_memory.get();
}

uint8_t* FieldRenderer::memory_for_masks(Field& field, size_t count, LabelType type) {
  const Size size = map_.size();
  field.type = type;
  return memory_for(field, size, count * size.width * size.height * label_bytes(type));
}

void FieldRenderer::paint_shapes(Field& field) {
  const auto& [plan, words, count, image] = std::get<Field::Shapes>(field.content);
  const LabelType type = plan->type.value_or(LabelType::kUint8);
  if (image != Size{} && image != image_) return;
  renderer_.clock().enter(kMasks);
  const PixelMap& map = map_for(*plan);
  if (!holds_fills(*plan, type)) return;
  uint8_t* const to = memory_for_masks(field, count, type);
  painter_.paint(renderer_.kernels(), words, count, map, type, to);
  field.is_done = true;
}

void FieldRenderer::render_file(Field& field, const Encoded& encoded) {
  const auto* const mask = std::get_if<Field::Masks>(&field.content);
  if (!mask) return render_image(field, {.encoded = encoded});
  renderer_.clock().enter(kMasks);
  Decoder& decoder = mask_decoders_[Decoders::choose(encoded.file)];
  if (decoder.open(encoded, false).size != image_) return;
  if (encoded.checksum && !decoder.verifies_checksum()) throw Declined{"unverified checksum"};
  const Box window = map_for(*mask->plan).window();
  write_labels(field, labels_.read(decoder, image_, window, *mask->labels));
}

void FieldRenderer::render_labels(Field& field, const MaskView& labels) {
  if (labels.window == Box::whole(image_)) write_labels(field, labels);
}

void FieldRenderer::write_labels(Field& field, const MaskView& labels) {
  const MaskPlan& plan = *std::get<Field::Masks>(field.content).plan;
  const LabelType type = plan.type.value_or(labels.type);
  renderer_.clock().enter(kMasks);
  const PixelMap& map = map_for(plan);
  const bool is_from_file = std::get<Field::Masks>(field.content).labels != nullptr;
  if (is_from_file && !holds_fills(plan, type)) return;
  move_masks(renderer_.kernels(), labels, map, type, memory_for_masks(field, labels.count, type));
  field.is_done = true;
}

void FieldRenderer::render_image(Field& field, ImageSource source) {
  const Plan& plan = *std::get<Field::Image>(field.content).plan;
  source.upright = upright_;
  PlanRunner& result = renderer_.render(source, plan, key_);
  if (result.image_size() != image_) return;
  renderer_.clock().enter(kOutput);
  const OutputFormat& format = *plan.views.at(0).output;
  result.write(0, format, memory_for(field, result.size(0), format.image_bytes(result.size(0))));
  field.is_done = true;
}

}  // namespace stoker
