#include "jpeg/metadata.h"

#include "jpeg/cursor.h"

namespace stoker::jpeg {
namespace {

using namespace std::string_view_literals;

// Pillow takes the first two items of XResolution, and fails if it is a shorter string.
void check_exif(Bytes tiff) {
  constexpr int kXResolution = 0x011A;
  constexpr int kByte = 1, kAscii = 2, kUndefined = 7;
  Cursor start(tiff);
  const bool big_endian = start.skip("MM\0*"sv);
  if (!big_endian && !start.skip("II*\0"sv)) throw Declined{"unusual EXIF data"};
  Cursor directory(tiff, big_endian);
  directory.take(Cursor(start.rest(), big_endian).long_word());
  for (int tags = directory.word(); tags > 0; --tags) {
    const int tag = directory.word(), type = directory.word();
    directory.take(8);
    if (tag == kXResolution && (type == kByte || type == kAscii || type == kUndefined)) {
      throw Declined{"unusual EXIF data"};
    }
  }
}

// Pillow forgives resources that are cut short, except just before the length of a name.
void check_photoshop(Cursor resources) {
  while (resources.skip("8BIM") && resources.rest().size() >= 2) {
    resources.word();
    const size_t padded_name = resources.byte() | 1;
    if (resources.rest().size() < padded_name + 4) return;
    resources.take(padded_name);
    const size_t padded_data = round_up<size_t>(resources.long_word(), 2);
    if (resources.rest().size() < padded_data) return;
    resources.take(padded_data);
  }
}

}  // namespace

void Metadata::read(int number, Bytes segment) {
  Cursor fields(segment);
  if (number == 0 && fields.skip("JFIF")) {
    const bool terminated = fields.take(3)[0] == 0;
    jfif |= terminated && segment.size() >= 14;
  } else if (number == 1 && fields.skip("Exif\0\0"sv)) {
    check_exif(fields.rest());
  } else if (number == 2 && fields.skip("ICC_PROFILE\0"sv)) {
    fields.take(2);
  } else if (number == 13 && fields.skip("Photoshop 3.0\0"sv)) {
    check_photoshop(fields);
  } else if (number == 14 && fields.skip("Adobe")) {
    adobe_transform = fields.take(7).back();
  }
}

}  // namespace stoker::jpeg
