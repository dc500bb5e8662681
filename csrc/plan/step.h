#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/counters.h"
#include "pixels/output.h"
#include "pixels/readers.h"

// A step is a piece of work on one image, with every random parameter already drawn. An op's `draw`
// adds steps. A step is a small struct of plain values that has:
//
//   void apply(Canvas& canvas, StepState& step) const;
//   std::optional<Box> input_window(StepState& step) const;   only if it can work on a window
//
// `input_window` returns the part of the input that `step.output_window` depends on. `apply` is
// then given only that part, and has to make only that window. A step without it, or for which it
// returns nothing, is given its whole input and makes its whole output.

namespace stoker {

// Holds one object of each type that is asked for, so that buffers are reused from image to image.
class Scratch {
 public:
  template <class T>
  T& get() {
    for (const auto& [type, object] : objects_) {
      if (type == &type_tag<T>) return *static_cast<T*>(object.get());
    }
    objects_.emplace_back(&type_tag<T>, std::make_shared<T>());
    return *static_cast<T*>(objects_.back().second.get());
  }

 private:
  template <class T>
  static inline char type_tag;

  std::vector<std::pair<const char*, std::shared_ptr<void>>> objects_;
};

// What the pipeline knows of one step of the current image.
struct StepState {
  const Kernels* kernels = nullptr;
  Size input, output;  // The whole sizes.
  Box input_window, output_window;
  Scratch scratch;  // This step's own, for what `input_window` prepares and `apply` uses.
};

// The image as it passes from step to step.
//
// It may have one channel where the user's transform would have three equal ones: a grey image is
// widened only when a step needs colour. Most steps loop over `image.channels` and need not care.
class Canvas {
 public:
  Canvas(const Kernels& kernels, StageClock& clock) : kernels_(kernels), clock_(clock) {}

  // Begins an image. Its pixels stay in `source` until a step asks for them.
  void start(RowReader& source, Size size);

  // Returns the current pixels, which a step may change in place.
  Image pixels();
  // Returns them with three channels.
  Image rgb_pixels();
  // Returns them with enough channels to hold `fill`.
  Image pixels_for(Colour fill) {
    return fill[0] == fill[1] && fill[1] == fill[2] ? pixels() : rgb_pixels();
  }

  // Replaces the current pixels, after one of the calls above, by uninitialised ones with as many
  // channels. The old ones can still be read, so a step can fill the new ones from them.
  Image new_pixels(Size size) { return current_ = allocate(size, current_.channels); }
  // Replaces the current pixels by an image in the step's own memory, or by a view of them.
  void set_pixels(Image image) { current_ = image; }
  // Drops all but a window of the current pixels.
  void keep_window(Box window);

  // Gives the current pixels as rows, straight from the decoder if no step has needed them yet.
  // The step must read them all, and then call `set_pixels`.
  RowReader& rows();

  // Maps every level to another. Successive maps are joined, and applied in one pass.
  void map_levels(const LevelMap& map);

  // Flips left to right. It costs nothing if no later step asks for the pixels.
  void mirror();

  // Returns the result, after the last step.
  FinishedImage finished();

  // Returns working memory that all steps share.
  template <class T>
  T& scratch() {
    return scratch_.get<T>();
  }

  const Kernels& kernels() const { return kernels_; }
  StageClock& clock() const { return clock_; }

 private:
  void read_source();
  void apply_pending_map();
  Image allocate(Size size, int channels) {
    return allocate_image(buffers_[turn_ ^= 1], size, channels);
  }

  const Kernels& kernels_;
  StageClock& clock_;
  RowReader* source_ = nullptr;
  Size source_size_;
  Image current_;               // It has no data while the pixels are still in the source.
  Buffer<uint8_t> buffers_[2];  // They are used in turns.
  int turn_ = 0;
  ImageReader reader_;
  LevelMap pending_map_{};
  bool has_pending_map_ = false;
  bool has_pending_mirror_ = false;
  Scratch scratch_;
};

// Any step, with the sizes of its input and output. It is stored in place, since a tiny image takes
// only a microsecond or two in all.
class Step {
 public:
  template <class T>
  Step(const T& step, Size input_size, Size output_size) : input(input_size), output(output_size) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof storage_ &&
                      alignof(T) <= alignof(double),
                  "a step holds a few plain values; for more, let it point into its op");
    new (storage_) T(step);
    apply_ = [](const void* self, Canvas& canvas, StepState& state) {
      static_cast<const T*>(self)->apply(canvas, state);
    };
    if constexpr (requires { &T::input_window; }) {
      input_window_ = [](const void* self, StepState& state) -> std::optional<Box> {
        return static_cast<const T*>(self)->input_window(state);
      };
    }
  }

  std::optional<Box> input_window(StepState& state) const {
    return input_window_ ? input_window_(storage_, state) : std::nullopt;
  }
  void apply(Canvas& canvas, StepState& state) const { apply_(storage_, canvas, state); }

  Size input, output;

 private:
  std::optional<Box> (*input_window_)(const void*, StepState&) = nullptr;
  void (*apply_)(const void*, Canvas&, StepState&);
  alignas(double) std::byte storage_[96];
};

}  // namespace stoker
