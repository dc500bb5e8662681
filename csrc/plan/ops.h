#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/geometry.h"
#include "base/random.h"
#include "pixels/adjustment.h"
#include "pixels/border.h"
#include "pixels/output.h"
#include "pixels/taps.h"

// What to do to every image. These mirror the ops in stoker/native, which describe the fields.

namespace stoker::ops {

struct Op;
using Ops = std::vector<Op>;

// One of these is drawn for each image.
using Filters = std::vector<Filter>;

enum class Library { kTimm, kV1, kV2 };

// Whose version of an op is meant, and what it would have been given.
struct Dialect {
  Library library;
  bool tensor;
  bool single_channel;

  Arithmetic arithmetic() const {
    if (!tensor) return Arithmetic::kPillow;
    return library == Library::kV1 ? Arithmetic::kTensorV1 : Arithmetic::kTensorV2;
  }
};

struct Margins {
  int left, top, right, bottom;
};

struct Point {
  double x, y;
};

// Crops, resizes and flips

struct RandomResizedCrop {
  Size size;
  Interval scale, ratio;
  Filters filters;
  Resampling resampling = Resampling::kPillow13;
};

struct Resize {
  Size size;
  Filter filter;
  Resampling resampling = Resampling::kPillow13;
};

struct ResizeShorterSide {
  std::optional<int> side;
  std::optional<int> max_side;
  Filter filter;
  Resampling resampling = Resampling::kPillow13;
};

struct ResizeKeepRatio {
  Size size;
  double longest;
  Filters filters;
  double scale_probability;
  Interval scale;
  bool scales_area;
  double aspect_probability;
  Interval aspect;
  Resampling resampling = Resampling::kPillow13;
};

struct ResizeToSequence {
  Size patch;
  int max_patches;
  bool whole_patches;
  std::optional<double> max_ratio;
  Filters filters;
  std::optional<Interval> crop_scale, crop_ratio;
  Resampling resampling = Resampling::kPillow13;
};

struct CenterCrop {
  Size size;
  Border border;
};

struct CornerCrop {
  Size size;
  bool right, bottom;
};

struct Pad {
  Margins margins;
  Border border;
};

struct RandomCrop {
  Size size;
  Margins margins;
  Border border;
  bool pad_if_needed;
  Library library;
};

struct RandomCropOrPad {
  Size size;
  Border border;
};

struct Flip {
  bool horizontal;
  std::optional<double> probability;
};

// Affine transforms

struct RandomRotation {
  Interval degrees;
  Filter filter;
  bool expand;
  std::optional<Point> centre;
  Colour fill;
};

struct RandomAffine {
  Interval degrees;
  Point translate;
  Interval scale, shear_x, shear_y;
  Filter filter;
  std::optional<Point> centre;
  Colour fill;
  Library library;
};

// Colours

struct Adjust {
  std::string name;
  std::optional<double> probability;
  Effect effect;
  double value;
  Dialect dialect;
};

struct ColorJitter {
  std::array<std::optional<Interval>, 4> ranges;
  Dialect dialect;
};

struct GaussianBlur {
  Size kernel;
  Interval sigma;
};

// Policies

struct Bins {
  std::vector<double> values;
};

struct BinsOfSide {
  double fraction;
  int count;
  Range used;
};

struct Level {
  double magnitude, deviation, most;
  double gain;
  bool whole, of_side, spread;
};

struct Augmentation {
  Effect effect;
  double probability;
  std::variant<Bins, BinsOfSide, Level> strength;
  bool is_signed;
  double offset;
  Interval limits;
  Filters filters;
  std::optional<Colour> fill;
  Dialect dialect;
};

struct RandAugment {
  std::string name;
  std::vector<Augmentation> choices;
  std::vector<double> weights;
  int count;
};

struct AutoAugment {
  std::vector<std::vector<Augmentation>> policies;
};

enum class Blending { kTorchvision, kTimm, kTimmBlended };

struct AugMix {
  std::vector<Augmentation> choices;
  int width, depth;
  double alpha;
  Blending blending;
};

// Erasing

enum class Filling { kConstant, kRandomColour, kNoise };

struct Eraser {
  Filling filling;
  PerChannel value;
  int channels;
  bool on_floats;
};

struct RandomErasing {
  double probability;
  Interval scale, ratio;
  Range counts;
  int splits;
  Eraser eraser;
};

struct Cutout {
  double probability;
  int length, count;
  Eraser eraser;
};

// Containers

struct RandomApply {
  double probability;
  Ops ops;
};

struct RandomChoice {
  std::vector<double> weights;
  std::vector<Ops> branches;
};

struct RandomOrder {
  std::vector<Ops> branches;
};

struct Op {
  std::variant<RandomResizedCrop, Resize, ResizeShorterSide, ResizeKeepRatio, ResizeToSequence,
               CenterCrop, CornerCrop, Pad, RandomCrop, RandomCropOrPad, Flip, RandomRotation,
               RandomAffine, Adjust, ColorJitter, GaussianBlur, RandAugment, AutoAugment, AugMix,
               RandomErasing, Cutout, RandomApply, RandomChoice, RandomOrder>
      value;
};

}  // namespace stoker::ops

namespace stoker {

// One output for each sample.
struct View {
  ops::Ops ops;
  OutputFormat output;
};

// The shared ops run once, and each view goes on from their result. With one view there are none.
struct Plan {
  ops::Ops shared;
  std::vector<View> views;
};

}  // namespace stoker
