#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "pixels/patch.h"

// The draws in the form that a trace shows. docs/ops.md lists them.

namespace stoker {

struct Note {
  using List = std::vector<Note>;
  using Fields = std::vector<std::pair<const char*, Note>>;

  // The values under a patch, which are only made if someone reads the trace.
  struct Noise {
    Patch patch;
    int channels;
  };

  Note() = default;
  template <class T>
    requires(!std::is_same_v<T, Note>)
  Note(T content) : value(std::move(content)) {}

  template <class Items>
  static Note list(const Items& items) {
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

using Draws = std::vector<std::pair<std::string, Note::Fields>>;

}  // namespace stoker
