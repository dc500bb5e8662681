#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/distributions.h"
#include "pixels/border.h"
#include "pixels/patch.h"
#include "plan/plan.h"
#include "plan/step.h"

// Turns the ops of a plan into the steps of one sample. This is the only implementation of the
// random draws: pixels, traces and the geometry of targets all come from it.

namespace stoker {

// No image may have a side of this many pixels, so sums of a few sides fit an int.
constexpr int kMaxSide = 1 << 28;

// Python's round(), by which halves go to the even neighbour. The result is within ±kMaxSide.
int round_to_int(double value);

// A drawn parameter in the form that a trace shows. `stoker.Trace` lists those of each op.
struct TraceValue {
  using List = std::vector<TraceValue>;
  using Fields = std::vector<std::pair<const char*, TraceValue>>;

  // The values under a patch, which are only generated if someone reads the trace.
  struct Noise {
    Patch patch;
    int channels;
  };

  TraceValue() = default;
  template <class T>
    requires(!std::is_same_v<T, TraceValue>)
  TraceValue(T content) : value(std::move(content)) {}

  template <class Items>
  static TraceValue list(const Items& items) {
    return List(items.begin(), items.end());
  }

  static Fields box(Box box) {
    return {{"top", box.y.begin},
            {"left", box.x.begin},
            {"height", box.y.size()},
            {"width", box.x.size()}};
  }

  std::variant<std::monostate, bool, int, double, const char*, List, Fields, Noise> value;
};

// The name and the drawn parameters of each random op, in the order applied.
using Trace = std::vector<std::pair<std::string, TraceValue::Fields>>;

// What one step does to coordinates, so that boxes and masks can follow the pixels.
struct Move {
  // "crop", "resize", "flip", "rotate", "affine", "perspective", or "warp" for any other.
  const char* kind;
  size_t op;  // The number of the outermost op that it is part of.
  Size input, output;
  TraceValue::Fields details;  // docs/core.md lists those of each kind.

  template <class T>
  const T& detail(std::string_view name) const {
    for (const auto& [own, traced] : details) {
      if (own == name) return std::get<T>(traced.value);
    }
    throw std::logic_error("a move has no " + std::string(name));
  }
};
using Moves = std::vector<Move>;

// What a list of ops has drawn for one image.
struct StepList {
  std::vector<Step> steps;
  std::vector<Patch> patches;  // They are erased after the result has been converted to floats.
  Size size;                   // The size of the result.
};

// What a whole plan has drawn for one image.
struct DrawnPlan {
  StepList shared;
  std::vector<StepList> views;
};

// `trace` may be null. Throws std::invalid_argument if an op does not fit the image.
void draw_plan(const Plan& plan, SampleKey key, Size image, DrawnPlan& drawn, Trace* trace);

// Returns what the same draws do to coordinates. The plan must have one view.
Moves draw_moves(const Plan& plan, SampleKey key, Size image);

// What an op's `draw` works with.
class StepBuilder {
 public:
  // An op that reads boxes follows the moves before it, so a key with boxes has them recorded.
  StepBuilder(SampleKey key, Trace* trace, bool records_moves)
      : key_(make_key({kDrawing, key.seed, key.epoch, key.position})),
        boxes_(key.boxes),
        trace_(trace),
        records_moves_(records_moves || key.boxes) {}

  // Draws `ops` into `list`. The image is row `row` of the `rows` in its batch.
  void draw(const Ops& ops, Size image, int row, int rows, StepList& list);

  // The size of the image after the steps added so far.
  Size size() const { return list_->size; }
  // A batch has all the images of its first view, and then those of the next.
  int batch_row() const { return row_; }
  int batch_rows() const { return rows_; }
  // The sample's boxes before any step, or null.
  const SampleBoxes* boxes() const { return boxes_; }

  // Returns the op's own generator. A random op calls this once. A fixed op must not call it, so
  // that adding one leaves the draws of the others as they were.
  Random next_random() {
    return Random(container_ ? container_->bits() : extend_key(key_, random_ops_++));
  }

  // Draws whether an op is applied, and traces that under `name`. It calls `next_random`.
  bool applies(std::string_view name, Probability probability);

  // Draws the ops inside a container. They take their generators from the container's, so whether
  // they run leaves the draws of later ops as they were.
  void draw_inside(const Ops& ops, Random& container);

  // Adds a step (see plan/step.h) whose result has the size `output`.
  template <class T>
  void add(const T& step, Size output) {
    check_size(output);
    list_->steps.emplace_back(step, size(), output);
    list_->size = output;
  }
  // Adds a step that keeps the size.
  template <class T>
  void add(const T& step) {
    add(step, size());
  }
  void add_patch(const Patch& patch) { list_->patches.push_back(patch); }

  // Reports drawn parameters to `Loader.trace`. Call it only if `is_tracing`.
  void trace(std::string_view name, TraceValue::Fields fields);
  bool is_tracing() const { return trace_ != nullptr; }

  // Reports how the next step moves pixels. Call it only if `is_recording_moves`.
  void record_move(const char* kind, Size output, TraceValue::Fields details);
  bool is_recording_moves() const { return records_moves_; }
  Moves& moves() { return moves_; }

  // Throws std::invalid_argument with the message "<problem> an image of <width> x <height>".
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  void check_size(Size output) const;

  uint64_t key_;
  const SampleBoxes* boxes_;
  Trace* trace_;
  bool records_moves_;
  Moves moves_;
  StepList* list_ = nullptr;
  size_t outermost_op_ = 0;
  int row_ = 0;
  int rows_ = 1;
  uint64_t random_ops_ = 0;
  Random* container_ = nullptr;
};

}  // namespace stoker
