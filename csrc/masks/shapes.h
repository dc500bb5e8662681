#pragma once

#include <string_view>
#include <vector>

#include "masks/mask.h"

// COCO's polygons and run lengths, and the instance masks that pycocotools decodes from them.

namespace stoker {

// Checks one object's segmentation, and packs it. Everything here throws std::invalid_argument.
//
// An object is the number of its parts, and then each part: the number of a polygon's coordinates
// and those, in fifths of a pixel; or the complement of the number of runs, and those.
class ShapePacker {
 public:
  // `image` may be empty if it is not known, and the object has only polygons.
  explicit ShapePacker(Size image) : image_(image) {}

  void add_polygon(std::span<const double> coordinates);
  void add_runs(std::span<const int64_t> lengths);
  // Takes run lengths in the compressed form of COCO's JSON.
  void add_runs(std::string_view text);

  const std::vector<int32_t>& words() const { return words_; }

 private:
  Size image_;
  std::vector<int32_t> words_{0};
};

// Draws objects as masks, for one thread.
class ShapePainter {
 public:
  // Writes a mask for each of the `count` packed objects, as `map` would move it. Unless the map
  // has a warp, the masks never exist at the size of the image.
  void paint(const Kernels& kernels, std::span<const int32_t> words, size_t count,
             const PixelMap& map, LabelType type, void* to);

 private:
  // Going down this column, a part begins or ends at this row.
  struct Crossing {
    int32_t column, row;
  };

  template <class T>
  void paint_aligned(std::span<const int32_t> words, size_t count, const PixelMap& map, T* to);
  template <class T>
  Box paint_part(const PixelMap& map, T* to);
  void invert_columns(const PixelMap& map);
  void cross_edge(int x0, int y0, int x1, int y1, Size image);
  void cross_runs(std::span<const int32_t> lengths, Size image);

  std::vector<Crossing> crossings_;
  // The columns of the result that show a column of the image form a linked list.
  std::vector<int32_t> first_shown_, next_shown_;
  std::vector<int32_t> row_starts_, toggled_;
  std::vector<uint8_t> is_inside_;
  // For each object, the columns of the result and the rows of the image that it lies in.
  std::vector<Box> extents_;
  PixelMap unmoved_;
  Buffer<uint8_t> whole_masks_;
};

}  // namespace stoker
