#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/step_builder.h"

namespace stoker {

// What one of a plan's outermost ops does to masks, beyond what its moves say.
struct MaskRule {
  double fill;
  bool nearest_exact;  // It resizes with torch's "nearest-exact", and not with "nearest".
};

// Says which pixel of a mask each pixel of the result is, after a sample's moves.
//
// torchvision moves masks by nearest neighbour, so all the moves together only choose among the
// original pixels, and no mask is ever made between two of them. A negative coordinate is a mark
// for padding. Where a row and a column both have one, the smaller is that of the later move.
class PixelMap {
 public:
  // Ops for which there is no rule leave masks where they are.
  void build(const Moves& moves, std::span<const MaskRule> rules, Size input);

  Size input() const { return input_; }
  Size size() const { return stages_.back().size(); }
  // The part of the input that the result depends on. It is never empty.
  Box window() const;
  double fill(int32_t mark) const { return fills_[~mark]; }

  // Whether there is no warp, so that a pixel's column does not depend on its row.
  bool is_aligned() const { return stages_.size() == 1; }

  // These three describe an aligned map.
  const std::vector<int32_t>& rows() const { return stages_[0].rows; }
  const std::vector<int32_t>& columns() const { return stages_[0].columns; }
  // Stretches of columns that are all the same padding, or all in the input.
  const std::vector<Range>& column_runs() const { return column_runs_; }

  // Finds the input of one row of any map. A pixel that is padding has its mark in `columns`.
  void locate(const Kernels& kernels, int y, int32_t* columns, int32_t* rows) const;

  // A rotation, an affine transform or a perspective, as torchvision computes it for tensors.
  struct Grid {
    std::array<float, 3> across, down;  // They give coordinates from -1 to 1.
    std::array<float, 2> depth;         // Only a perspective has it.
    bool is_perspective;
    Point first;  // The coordinates of the first pixel of the output.
    Size input;
    int32_t mark;
  };

 private:
  // A warp, which the first stage lacks, and the crops, pads, resizes and flips after it.
  struct Stage {
    Grid grid;
    std::vector<int32_t> columns, rows;

    Size size() const { return {int(columns.size()), int(rows.size())}; }
  };

  void add_stage(Size size, const Grid& grid);
  void add(const Move& move, MaskRule rule);

  Size input_;
  std::vector<Stage> stages_;
  std::vector<double> fills_;
  std::vector<Range> column_runs_;
};

}  // namespace stoker
