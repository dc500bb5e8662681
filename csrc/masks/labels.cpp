#include "masks/labels.h"

#include <cstring>

namespace stoker {
namespace {

// Whether the colour channels are equal everywhere, and any alpha is the same everywhere.
bool is_plain_grey(const PixelView& pixels) {
  const int green = pixels.channels >= kRgb, blue = 2 * green;
  const bool has_alpha = pixels.channels % 2 == 0;
  const int alpha = pixels.channels - 1, first_alpha = pixels.data[alpha];
  int differences = 0;
  for (int y = 0; y < pixels.size.height; ++y) {
    for (int x = 0; x < pixels.size.width; ++x) {
      const uint8_t* const pixel = pixels.at(x, y);
      differences |= (pixel[0] ^ pixel[green]) | (pixel[0] ^ pixel[blue]);
      if (has_alpha) differences |= pixel[alpha] ^ first_alpha;
    }
  }
  return differences == 0;
}

}  // namespace

int32_t LabelTable::label_of(int32_t key) const {
  const auto found = std::ranges::lower_bound(keys, key);
  if (found != keys.end() && *found == key) return labels[found - keys.begin()];
  if (!others && !keeps_others) throw Declined{"a value of no class"};
  return others.value_or(key);
}

MaskView LabelReader::read(Decoder& decoder, Size size, Box window, const LabelTable& table) {
  // This also declines the formats that do not keep exact values, whatever the table is.
  const StoredValues stored = decoder.stored_values(Box::whole(size));
  if (table.has_colours) return read_colours(decoder, size, table);
  const PixelView pixels = stored.pixels;
  if (pixels.channels > 1 && !is_plain_grey(pixels)) throw Declined{"a mask in colour"};
  const bool keeps_others = !table.others && table.keeps_others;
  if (!table.others && !table.keeps_others) window = Box::whole(size);
  if (stored.item_bytes == 2) {
    return looked_up(window, table, table.fits_bytes && !keeps_others, [pixels](int x, int y) {
      uint16_t value;
      std::memcpy(&value, pixels.at(x, y), sizeof value);
      return value;
    });
  }
  if (pixels.channels == 1 && table.keys.empty() && keeps_others)
    return {pixels.data, LabelType::kUint8, Box::whole(size), pixels.row_stride};
  return looked_up(window, table, table.fits_bytes,
                   [pixels](int x, int y) { return *pixels.at(x, y); });
}

MaskView LabelReader::read_colours(Decoder& decoder, Size size, const LabelTable& table) {
  RowReader& rows = decoder.rows(Box::whole(size));
  const Image image = allocate_image(colours_, size, rows.channels());
  rows.read(image);
  return looked_up(Box::whole(size), table, table.fits_bytes, [rgb = image.as_rgb()](int x, int y) {
    return rgb.line(y, 0)[x] << 16 | rgb.line(y, 1)[x] << 8 | rgb.line(y, 2)[x];
  });
}

// Neighbours in a mask mostly have the same value, so the table is searched only where it changes.
template <class KeyAt>
MaskView LabelReader::looked_up(Box window, const LabelTable& table, bool fits_bytes,
                                KeyAt key_at) {
  const LabelType type = fits_bytes ? LabelType::kUint8 : LabelType::kInt32;
  const ptrdiff_t row_stride = window.x.size() * label_bytes(type);
  uint8_t* const data = labels_.reserve(row_stride * window.y.size());
  const auto write = [&table, window, key_at]<class T>(T* __restrict to) {
    int32_t key = -1, label = 0;
    for (int y = window.y.begin; y < window.y.end; ++y) {
      for (int x = window.x.begin; x < window.x.end; ++x) {
        if (key_at(x, y) != key) [[unlikely]]
          label = table.label_of(key = key_at(x, y));
        *to++ = T(label);
      }
    }
  };
  fits_bytes ? write(data) : write(reinterpret_cast<int32_t*>(data));
  return {data, type, window, row_stride};
}

}  // namespace stoker
