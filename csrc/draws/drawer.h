#pragma once

#include <string_view>

#include "base/distributions.h"
#include "draws/draws.h"

namespace stoker {

// Turns the ops of a plan into steps for one sample.
class Drawer {
 public:
  Drawer(SampleKey key, Draws* trace, Moves* moves = nullptr)
      : key_(make_key({kDrawing, key.seed, key.epoch, key.position})),
        trace_(trace),
        moves_(moves) {}

  // A batch has all the images of its first view, then those of the next; this is image `row`.
  void draw_route(const ops::Ops& ops, Size image, int row, int rows, Route& route);

 private:
  void draw_one(const ops::Op& op);
  void draw_inside(const ops::Ops& ops, Random& container);
  Random next_random();
  void add(const Step::Action& action, Size output);
  void add(const Step::Action& action) { add(action, size()); }
  void note(std::string_view name, Note::Fields fields);
  void warp(const Warp& warp, Size output);
  void move(Move::Kind kind, Box output);
  [[noreturn]] void refuse(std::string_view problem) const;
  Size size() const { return route_->size; }

  // drawer.cpp
  void draw(const ops::RandomApply&);
  void draw(const ops::RandomChoice&);
  void draw(const ops::RandomOrder&);

  // crops.cpp
  void draw(const ops::RandomResizedCrop&);
  void draw(const ops::Resize&);
  void draw(const ops::ResizeShorterSide&);
  void draw(const ops::ResizeKeepRatio&);
  void draw(const ops::ResizeToSequence&);
  void draw(const ops::CenterCrop&);
  void draw(const ops::CornerCrop&);
  void draw(const ops::Pad&);
  void draw(const ops::RandomCrop&);
  void draw(const ops::RandomCropOrPad&);
  void draw(const ops::Flip&);
  void crop(Box box, Border border = {});
  void pad(ops::Margins margins, Border border);
  void resize(Size size, Filter filter, Resampling resampling);
  void require_room(Size crop) const;

  // effects.cpp
  void draw(const ops::RandomRotation&);
  void draw(const ops::RandomAffine&);
  void draw(const ops::Adjust&);
  void draw(const ops::ColorJitter&);
  void draw(const ops::GaussianBlur&);
  void adjust(Effect effect, double value, ops::Dialect dialect);

  // policies.cpp
  void draw(const ops::RandAugment&);
  void draw(const ops::AutoAugment&);
  void draw(const ops::AugMix&);
  void augment(const ops::Augmentation&, Random& random, Note::List& applied);

  // erasing.cpp
  void draw(const ops::RandomErasing&);
  void draw(const ops::Cutout&);
  void erase(Box box, const ops::Eraser&, Random& random, Note::List& regions);

  uint64_t key_;
  Draws* trace_;
  Moves* moves_;
  size_t outermost_op_ = 0;
  Route* route_ = nullptr;
  int row_ = 0;
  int rows_ = 1;
  uint64_t random_ops_ = 0;
  Random* container_ = nullptr;
};

// Python's round(): halves go to the even neighbour.
int round_to_int(double value);

}  // namespace stoker
