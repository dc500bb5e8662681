// The list of all decoders. Their code is compiled here.

#include <string>

#include "codecs/decoder.h"
#include "codecs/jpeg.h"
#include "codecs/png.h"

namespace stoker {
namespace {

// Takes every file that no other decoder has claimed. The core never calls Python, so this declines
// the file, and the caller decodes it with Pillow and comes back with the pixels.
class PillowDecoder final : public Decoder {
 public:
  static constexpr const char* kFormat = "any";
  static bool probe(Bytes) { return true; }

  explicit PillowDecoder(DecoderContext&) {}

  ImageInfo open(const Encoded&, bool) override { throw Declined{reason()}; }
  RowReader& rows(Box) override { throw Declined{reason()}; }

 private:
  static const char* reason();
};

struct DecoderType {
  const char* format;
  bool (*probe)(Bytes);
  std::unique_ptr<Decoder> (*make)(DecoderContext&);
};

template <class T>
constexpr DecoderType decoder_type() {
  return {T::kFormat, T::probe, [](DecoderContext& context) -> std::unique_ptr<Decoder> {
            return std::make_unique<T>(context);
          }};
}

// A file goes to the first whose probe accepts it, so Pillow stays last.
constexpr DecoderType kDecoders[] = {
    decoder_type<JpegDecoder>(),
    decoder_type<PngDecoder>(),
    decoder_type<PillowDecoder>(),
};

const char* PillowDecoder::reason() {
  // It is never freed, since a worker thread may still be using it when the process exits.
  static const std::string* const text = [] {
    auto* const formats = new std::string("not a ");
    for (size_t i = 0; i + 1 < std::size(kDecoders); ++i)
      formats->append(i ? " or " : "").append(kDecoders[i].format);
    return formats;
  }();
  return text->c_str();
}

}  // namespace

int Decoders::choose(Bytes file) {
  int number = 0;
  while (!kDecoders[number].probe(file)) ++number;
  return number;
}

bool Decoders::has_native(Bytes file) { return choose(file) + 1 < std::ssize(kDecoders); }

Decoder& Decoders::operator[](int number) {
  made_.resize(std::size(kDecoders));
  std::unique_ptr<Decoder>& decoder = made_.at(number);
  if (!decoder) decoder = kDecoders[number].make(context_);
  return *decoder;
}

}  // namespace stoker
