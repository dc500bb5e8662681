// Reads the frozen values of stoker/native into their C++ twins.

#include "bindings/fields.h"

namespace stoker {

// Enums cross as their names.
void read_into(nb::handle from, Filter& to) { read_enum(from, kFilterNames, to); }
void read_into(nb::handle from, Resampling& to) { read_enum(from, kResamplingNames, to); }
void read_into(nb::handle from, Padding& to) {
  read_enum(from, {"constant", "edge", "reflect", "symmetric"}, to);
}
void read_into(nb::handle from, Mix::Mode& to) { read_enum(from, {"batch", "pair", "elem"}, to); }
void read_into(nb::handle from, Effect& to) { read_enum(from, kEffectNames, to); }

void read_into(nb::handle from, Size& to) { read_fields(from, to.height, to.width); }
void read_into(nb::handle from, Range& to) { read_fields(from, to.begin, to.end); }
void read_into(nb::handle from, Interval& to) { read_fields(from, to.low, to.high); }
void read_into(nb::handle from, Border& to) { read_fields(from, to.mode, to.fill); }

namespace ops {

void read_into(nb::handle from, Library& to) { read_enum(from, {"timm", "v1", "v2"}, to); }
void read_into(nb::handle from, Blending& to) {
  read_enum(from, {"torchvision", "timm", "timm_blended"}, to);
}
void read_into(nb::handle from, Filling& to) { read_enum(from, {"const", "rand", "pixel"}, to); }

void read_into(nb::handle from, Op& to);
void read_into(nb::handle from, decltype(Augmentation::strength)& to);

void read_into(nb::handle from, Dialect& to) {
  read_fields(from, to.library, to.tensor, to.single_channel);
}
void read_into(nb::handle from, Margins& to) {
  read_fields(from, to.left, to.top, to.right, to.bottom);
}
void read_into(nb::handle from, Point& to) { read_fields(from, to.x, to.y); }
void read_into(nb::handle from, RandomResizedCrop& to) {
  read_fields(from, to.size, to.scale, to.ratio, to.filters, to.resampling);
}
void read_into(nb::handle from, Resize& to) {
  read_fields(from, to.size, to.filter, to.resampling);
}
void read_into(nb::handle from, ResizeShorterSide& to) {
  read_fields(from, to.side, to.max_side, to.filter, to.resampling);
}
void read_into(nb::handle from, ResizeKeepRatio& to) {
  read_fields(from, to.size, to.longest, to.filters, to.scale_probability, to.scale, to.scales_area,
              to.aspect_probability, to.aspect, to.resampling);
}
void read_into(nb::handle from, ResizeToSequence& to) {
  read_fields(from, to.patch, to.max_patches, to.whole_patches, to.max_ratio, to.filters,
              to.crop_scale, to.crop_ratio, to.resampling);
}
void read_into(nb::handle from, CenterCrop& to) { read_fields(from, to.size, to.border); }
void read_into(nb::handle from, CornerCrop& to) { read_fields(from, to.size, to.right, to.bottom); }
void read_into(nb::handle from, Pad& to) { read_fields(from, to.margins, to.border); }
void read_into(nb::handle from, RandomCrop& to) {
  read_fields(from, to.size, to.margins, to.border, to.pad_if_needed, to.library);
}
void read_into(nb::handle from, RandomCropOrPad& to) { read_fields(from, to.size, to.border); }
void read_into(nb::handle from, Flip& to) { read_fields(from, to.horizontal, to.probability); }
void read_into(nb::handle from, RandomRotation& to) {
  read_fields(from, to.degrees, to.filter, to.expand, to.centre, to.fill);
}
void read_into(nb::handle from, RandomAffine& to) {
  read_fields(from, to.degrees, to.translate, to.scale, to.shear_x, to.shear_y, to.filter,
              to.centre, to.fill, to.library);
}
void read_into(nb::handle from, Adjust& to) {
  read_fields(from, to.name, to.probability, to.effect, to.value, to.dialect);
}
void read_into(nb::handle from, ColorJitter& to) { read_fields(from, to.ranges, to.dialect); }
void read_into(nb::handle from, GaussianBlur& to) { read_fields(from, to.kernel, to.sigma); }
void read_into(nb::handle from, Bins& to) { read_fields(from, to.values); }
void read_into(nb::handle from, BinsOfSide& to) {
  read_fields(from, to.fraction, to.count, to.used);
}
void read_into(nb::handle from, Level& to) {
  read_fields(from, to.magnitude, to.deviation, to.most, to.gain, to.whole, to.of_side, to.spread);
}
void read_into(nb::handle from, Augmentation& to) {
  read_fields(from, to.effect, to.probability, to.strength, to.is_signed, to.offset, to.limits,
              to.filters, to.fill, to.dialect);
}
void read_into(nb::handle from, RandAugment& to) {
  read_fields(from, to.name, to.choices, to.weights, to.count);
}
void read_into(nb::handle from, AutoAugment& to) { read_fields(from, to.policies); }
void read_into(nb::handle from, AugMix& to) {
  read_fields(from, to.choices, to.width, to.depth, to.alpha, to.blending);
}
void read_into(nb::handle from, Eraser& to) {
  read_fields(from, to.filling, to.value, to.channels, to.on_floats);
}
void read_into(nb::handle from, RandomErasing& to) {
  read_fields(from, to.probability, to.scale, to.ratio, to.counts, to.splits, to.eraser);
}
void read_into(nb::handle from, Cutout& to) {
  read_fields(from, to.probability, to.length, to.count, to.eraser);
}
void read_into(nb::handle from, RandomApply& to) { read_fields(from, to.probability, to.ops); }
void read_into(nb::handle from, RandomChoice& to) { read_fields(from, to.weights, to.branches); }
void read_into(nb::handle from, RandomOrder& to) { read_fields(from, to.branches); }

void read_into(nb::handle from, decltype(Augmentation::strength)& to) {
  read_variant(from, {"Bins", "BinsOfSide", "Level"}, to);
}

void read_into(nb::handle from, Op& to) {
  read_variant(from,
               {"RandomResizedCrop",
                "Resize",
                "ResizeShorterSide",
                "ResizeKeepRatio",
                "ResizeToSequence",
                "CenterCrop",
                "CornerCrop",
                "Pad",
                "RandomCrop",
                "RandomCropOrPad",
                "Flip",
                "RandomRotation",
                "RandomAffine",
                "Adjust",
                "ColorJitter",
                "GaussianBlur",
                "RandAugment",
                "AutoAugment",
                "AugMix",
                "RandomErasing",
                "Cutout",
                "RandomApply",
                "RandomChoice",
                "RandomOrder"},
               to.value);
}

}  // namespace ops

void read_into(nb::handle from, View& to) {
  OutputFormat& output = to.output;
  read_into(from.attr("ops"), to.ops);
  read_into(from.attr("channels"), output.channels);
  read_into(from.attr("channels_last"), output.channels_last);
  read_fields(from.attr("after_erasing"), output.patch_mean, output.patch_deviation);
  output.type = read_item_type(from.attr("dtype"));
  read_into(from.attr("leaves_floats"), output.leaves_floats);
  if (const nb::object table = from.attr("table"); !table.is_none() && !output.leaves_floats) {
    const auto items = nb::cast<nb::bytes>(table.attr("items"));
    PerChannel mean, deviation;
    read_fields(table.attr("guess"), mean, deviation);
    output.set_table({static_cast<const uint8_t*>(items.data()), items.size()}, mean, deviation);
  }
}

void read_into(nb::handle from, Mix::Method& to) { read_fields(from, to.cuts, to.alpha); }

Plan read_plan(nb::handle program) {
  Plan plan;
  read_fields(program, plan.shared, plan.views);
  if (plan.views.empty()) throw std::invalid_argument("a plan needs a view");
  return plan;
}

Mix read_mix(nb::handle from) {
  Mix to;
  read_fields(from, to.methods, to.weights, to.probability, to.mode, to.library, to.cut_sides,
              to.corrects_share);
  return to;
}

ItemType read_item_type(nb::handle dtype) {
  constexpr const char* kNames[] = {"torch.uint8", "torch.float16", "torch.bfloat16",
                                    "torch.float32", "torch.float64"};
  return static_cast<ItemType>(index_of(nb::str(dtype), kNames));
}

}  // namespace stoker
