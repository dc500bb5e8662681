#include "pixels/patch.h"

namespace stoker {

void Patch::line_values(const Kernels& kernels, int channel, int y, float* to) const {
  const int width = box.x.size();
  if (!noise) return void(std::fill_n(to, width, value[channel]));
  const uint32_t line = channel * box.y.size() + y;
  // Whole vectors are quicker than an exact count. `to` is a Buffer, with room for them.
  kernels.normal_noise(*noise, line * width, round_up<int>(width, kMaxVector / sizeof(float)), to);
}

void write_patch(const Kernels& kernels, const Patch& patch, const OutputFormat& format, Size size,
                 Buffer<float>& scratch, void* image) {
  const int width = patch.box.x.size();
  float* const values = scratch.reserve(width);
  const Layout layout{format.channels, size, format.channels_last};
  const ptrdiff_t step = layout.column_stride();
  for (int c = 0; c < format.channels; ++c) {
    const float mean = format.patch_mean[c], deviation = format.patch_deviation[c];
    for (int y = 0; y < patch.box.y.size(); ++y) {
      patch.line_values(kernels, c, y, values);
      for (int x = 0; x < width; ++x) values[x] = (values[x] - mean) / deviation;
      with_items(format.type, [&]<class Items>(Items) {
        auto* const line = static_cast<typename Items::Stored*>(image) +
                           layout.offset(c, patch.box.x.begin, patch.box.y.begin + y);
        for (int x = 0; x < width; ++x) line[x * step] = Items::write(values[x]);
      });
    }
  }
}

void append_patch(const Kernels& kernels, const Patch& patch, const OutputFormat& format,
                  std::vector<float>& to) {
  Patch shifted = patch;
  shifted.box = Box::whole(patch.noise ? patch.box.size() : Size{1, 1});
  OutputFormat planes = {.channels = format.channels,
                         .type = ItemType::kFloat32,
                         .patch_mean = format.patch_mean,
                         .patch_deviation = format.patch_deviation,
                         .table = {},
                         .formula = {}};
  const size_t start = to.size();
  to.resize(start + Layout{format.channels, shifted.box.size(), false}.items());
  Buffer<float> scratch;
  write_patch(kernels, shifted, planes, shifted.box.size(), scratch, &to[start]);
}

}  // namespace stoker
