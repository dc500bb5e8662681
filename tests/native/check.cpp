// Runs the core with no Python, for CPUs and builds that the extension cannot be tested on.
//
// Usage: check SET FILE...
// Prints a line for each file: a digest of its bytes, and one of all that was made from it.

#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>

#include "base/random.h"
#include "engine/renderer.h"

namespace {

using namespace stoker;

constexpr PerChannel kMean{0.485f, 0.456f, 0.406f}, kDeviation{0.229f, 0.224f, 0.225f};

// With `computed` false the guess is wrong, so the table is looked up.
template <Formula::Encoding kEncoding>
OutputFormat normalised(bool channels_last, bool computed) {
  std::vector<decltype(Formula::item<kEncoding>(0, {}, 0, 1))> items;
  for (int i = 0; i < kChannels * 256; ++i) {
    items.push_back(
        Formula::item<kEncoding>(i % 256, {1.f / 255, 0}, kMean[i / 256], kDeviation[i / 256]));
  }
  OutputFormat format;
  format.channels_last = channels_last;
  format.set_table({reinterpret_cast<const uint8_t*>(items.data()), items.size() * sizeof items[0]},
                   kMean, computed ? kDeviation : kMean);
  return format;
}

std::vector<Plan> make_plans() {
  const ops::RandomFlip mirror{true, 0.5}, upside_down{false, 0.5};
  const auto crop = [](Size size, Filter filter) {
    return ops::RandomResizedCrop{size, 0.08, 1, 0.75, 4. / 3, filter};
  };
  OutputFormat packed;
  packed.channels_last = true;
  return {
      {{}, {}},
      {{crop({224, 224}, Filter::kBilinear), mirror}, normalised<Formula::kFloat32>(false, true)},
      {{crop({97, 33}, Filter::kBicubic), upside_down}, normalised<Formula::kFloat16>(true, true)},
      {{mirror, crop({31, 170}, Filter::kBicubic)}, normalised<Formula::kBfloat16>(false, true)},
      {{ops::Resize{{13, 7}, Filter::kBilinear}}, normalised<Formula::kFloat32>(true, false)},
      {{ops::ResizeShorterSide{128, {}, Filter::kBilinear}, ops::CenterCrop{{140, 100}}}, packed},
  };
}

uint64_t digest_of(const Kernels& kernels, Image image, const OutputFormat& format) {
  std::vector<uint8_t> output(format.image_bytes(image.size));
  kernels.write_output(image, format, output.data());
  return kernels.digest(output).low;
}

uint64_t render(const Kernels& kernels, Bytes file, uint64_t position) {
  static const std::vector<Plan> plans = make_plans();
  uint64_t result = 0;
  for (const Plan& plan : plans) {
    // A new one each time, so that no buffer is larger than it has to be.
    const auto renderer = std::make_unique<Renderer>(kernels, nullptr, 1 << 24);
    const SampleKey key{1, 2, position};
    // Any bytes will do for the pixels that Pillow would supply.
    const Size size{71, static_cast<int>(std::min<size_t>(file.size() / 213, 40))};
    const Image supplied = renderer->render_pixels(file.data(), size, plan, key);
    const uint64_t from_pixels = digest_of(kernels, supplied, plan.output);
    const Image decoded = renderer->render_jpeg(file, plan, key);
    result = make_key({result, from_pixels, digest_of(kernels, decoded, plan.output)});
  }
  return result;
}

// The store never hands out a wrong index, but memory safety must not rest on a hash.
void decode_with_wrong_index(const Kernels& kernels, Bytes bytes, Random random) {
  const auto file = std::make_unique<jpeg::IndexedFile>();
  file->header = jpeg::parse_header(bytes);
  file->tables.build(file->header);
  file->index.lay_out(file->header, bytes.size() / 25);
  jpeg::ScanData scan;
  file->index.build(file->header, file->tables, kernels, scan);
  const std::span<uint8_t> index = file->index.bytes();
  for (int i = 0; i < 8; ++i) index[random.below(index.size())] ^= 1 << random.below(8);

  StageClock clock;
  jpeg::Decoder decoder(kernels, clock);
  Buffer<uint8_t> pixels;
  try {
    decoder.open(*file, Box::whole(file->header.size));
    decoder.read(allocate_image(pixels, file->header.size));
  } catch (const jpeg::Declined&) {
  }
}

}  // namespace

int main(int count, char** arguments) {
  const Kernels& kernels = kernels_for(arguments[1]);
  for (int i = 2; i < count; ++i) {
    std::ifstream stream(arguments[i], std::ios::binary);
    const std::vector<uint8_t> file(std::istreambuf_iterator<char>(stream), {});
    std::printf("%016llx ", static_cast<unsigned long long>(kernels.digest(file).low));
    try {
      std::printf("%016llx\n", static_cast<unsigned long long>(render(kernels, file, i)));
      decode_with_wrong_index(kernels, file, Random(i));
    } catch (const jpeg::Declined& declined) {
      std::printf("declined: %s\n", declined.reason);
    }
  }
}
