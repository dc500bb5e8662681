#include "jpeg/cursor.h"
#include "jpeg/header.h"

namespace stoker::jpeg {
namespace {

using namespace std::string_view_literals;

constexpr char kUnusualExif[] = "unusual EXIF data";

struct Tag {
  enum Type { kByte = 1, kAscii = 2, kShort = 3, kUndefined = 7 };

  int number;
  int type;
  uint32_t count;
  Cursor value;  // or, if that takes more than four bytes, its offset
};

template <class Visitor>
void for_each_tag(Bytes tiff, Visitor visit) {
  Cursor start(tiff);
  const bool big_endian = start.skip("MM\0*"sv);
  if (!big_endian && !start.skip("II*\0"sv)) throw Declined{kUnusualExif};
  Cursor directory(tiff, big_endian);
  directory.take(Cursor(start.rest(), big_endian).long_word());
  for (int tags = directory.word(); tags > 0; --tags)
    visit(Tag{directory.word(), directory.word(), directory.long_word(),
              Cursor(directory.take(4), big_endian)});
}

// Pillow takes the first two items of XResolution, and fails if it is a shorter string.
void check_exif(Bytes tiff) {
  constexpr int kXResolution = 0x011A;
  for_each_tag(tiff, [](Tag tag) {
    const bool text =
        tag.type == Tag::kByte || tag.type == Tag::kAscii || tag.type == Tag::kUndefined;
    if (tag.number == kXResolution && text) throw Declined{kUnusualExif};
  });
}

bool lies_within(Tag tag, Bytes tiff) {
  constexpr uint64_t kItemBytes[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
  const uint64_t bytes = (tag.type < std::ssize(kItemBytes) ? kItemBytes[tag.type] : 8) * tag.count;
  return bytes <= 4 || tag.value.long_word() + bytes <= tiff.size();
}

std::optional<int> exif_orientation(Bytes tiff) {
  constexpr int kOrientation = 0x0112;
  std::optional<int> orientation;
  bool intact = true;  // Pillow stops reading at a tag that points outside.
  for_each_tag(tiff, [&](Tag tag) {
    intact = intact && lies_within(tag, tiff);
    if (tag.number != kOrientation) return;
    if (!intact || tag.type != Tag::kShort || tag.count != 1) throw Declined{kUnusualExif};
    orientation = tag.value.word();
  });
  return orientation;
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
    check_exif(exif = fields.rest());
    ++exif_segments;
  } else if (number == 1 && fields.skip("http://ns.adobe.com/xap/1.0/\0"sv)) {
    xmp = fields.rest();
  } else if (number == 2 && fields.skip("ICC_PROFILE\0"sv)) {
    fields.take(2);
  } else if (number == 2 && fields.skip("MPF\0"sv)) {
    has_more_pictures = true;
  } else if (number == 13 && fields.skip("Photoshop 3.0\0"sv)) {
    check_photoshop(fields);
  } else if (number == 14 && fields.skip("Adobe")) {
    adobe_transform = fields.take(7).back();
  }
}

int Metadata::orientation() const {
  if (exif_segments > 1) throw Declined{kUnusualExif};
  if (const auto number = exif_segments ? exif_orientation(exif) : std::nullopt)
    return *number >= 1 && *number <= 8 ? *number : 1;
  const std::string_view text(reinterpret_cast<const char*>(xmp.data()), xmp.size());
  if (text.find("tiff:Orientation") != text.npos) throw Declined{"orientation in XMP data"};
  return 1;
}

}  // namespace stoker::jpeg
