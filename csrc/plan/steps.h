#pragma once

#include <variant>
#include <vector>

#include "pixels/patch.h"
#include "pixels/warp.h"
#include "plan/ops.h"

// What to do to one image, once the draws are made and the sizes are known.

namespace stoker {

namespace steps {

struct Crop {
  Box box;
  Border border;
};

struct Resize {
  Filter filter;
  Resampling resampling;
};

struct Flip {
  bool horizontal;
};

struct Fill {
  Box box;
  Colour colour;
};

struct Sharpen {
  double factor;
  Arithmetic arithmetic;
};

struct BoxBlur {
  double sigma;
};

struct GaussianBlur {
  Size kernel;
  double sigma;
};

// AugMix: the steps of each chain start from the image that BeginMix saw.
struct BeginMix {
  ops::Blending blending;
  float share;  // of all the chains together
};

struct EndChain {
  float weight;
  bool last;
};

}  // namespace steps

struct Step {
  using Action = std::variant<steps::Crop, steps::Resize, steps::Flip, Adjustment, Warp,
                              steps::Fill, steps::Sharpen, steps::BoxBlur, steps::GaussianBlur,
                              steps::BeginMix, steps::EndChain>;

  Action action;
  Size input;
  Size output;
};

struct Route {
  std::vector<Step> steps;
  std::vector<Patch> patches;
  Size size;  // of the result
};

// The routes of one sample through a plan.
struct Routes {
  Route shared;
  std::vector<Route> views;
};

}  // namespace stoker
