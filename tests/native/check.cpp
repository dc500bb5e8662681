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
#include "jpeg/file_bands.h"
#include "jpeg/window_reader.h"
#include "ops/table.h"
#include "png/unfilter.h"

namespace {

using namespace stoker;
using ops::Effect;
using Output = std::shared_ptr<const OutputFormat>;
using Filters = std::vector<Filter>;

constexpr PerChannel kMean{0.485f, 0.456f, 0.406f}, kDeviation{0.229f, 0.224f, 0.225f};

// With `computed` false the guess is wrong, so the table is looked up.
template <Formula::Encoding kEncoding>
Output normalised(bool channels_last, bool computed) {
  std::vector<decltype(Formula::item<kEncoding>(0, {}, 0, 1))> items;
  for (int i = 0; i < kRgb * 256; ++i) {
    items.push_back(
        Formula::item<kEncoding>(i % 256, {1.f / 255, 0}, kMean[i / 256], kDeviation[i / 256]));
  }
  OutputFormat format;
  format.channels_last = channels_last;
  format.type = kEncoding == Formula::kFloat32   ? ItemType::kFloat32
                : kEncoding == Formula::kFloat16 ? ItemType::kFloat16
                                                 : ItemType::kBfloat16;
  format.set_table({reinterpret_cast<const uint8_t*>(items.data()), items.size() * sizeof items[0]},
                   kMean, computed ? kDeviation : kMean);
  return std::make_shared<OutputFormat>(format);
}

Output as_bytes(bool channels_last = false) {
  OutputFormat format;
  format.channels_last = channels_last;
  return std::make_shared<OutputFormat>(format);
}

constexpr Resampling kPillow = Resampling::kPillow13;
constexpr Interval kScale{0.08, 1}, kRatio{0.75, 4. / 3};

Op crop(Size size, Filters filters) {
  return make_op(ops::RandomResizedCrop{size, kScale, kRatio, filters, kPillow});
}

// Returns every effect, at strengths around 1.
std::vector<ops::Augmentation> all_effects(Reference reference) {
  Filters filters{Filter::kNearest, Filter::kBilinear, Filter::kBicubic};
  if (reference.tensor) filters.pop_back();
  std::vector<ops::Augmentation> effects;
  for (size_t i = 0; i < enum_names(Effect()).size(); ++i) {
    const auto effect = static_cast<Effect>(i);
    const double scale = effect == Effect::kHue ? 0.3 : effect == Effect::kRotate ? 30 : 1;
    const double offset = effect == Effect::kPosterize || effect == Effect::kSolarize ? 5 : 0;
    const ops::Bins bins{{0.3 * scale, 1.4 * scale}};
    effects.push_back(
        {effect, 1, bins, false, offset, {-99, 99}, filters, Colour{1, 2, 3}, reference});
  }
  return effects;
}

Plan augmenting_plan() {
  const auto mix = [](Reference reference, ops::Blending blending) {
    return make_op(ops::AugMix{all_effects(reference), 2, 3, 1, blending});
  };
  const auto pad = [](Padding mode) { return make_op(ops::Pad{{3, 40, 9, 0}, {mode, {7, 8, 9}}}); };
  const ops::Eraser noise{ops::Filling::kNoise, {}, 3, true};
  const Op erase = make_op(ops::RandomErasing{1, {0.02, 0.3}, {0.3, 3}, {1, 3}, 0, noise});
  const Op blur = make_op(ops::GaussianBlur{{9, 5}, {0.1, 2}});
  const Op effects =
      make_op(ops::RandAugment{"", all_effects({Library::kTimm, false, false}), {}, 3});
  return {{crop({75, 41}, {Filter::kBox, Filter::kHamming, Filter::kLanczos, Filter::kNearest})},
          {{{mix({Library::kTimm, false, false}, ops::Blending::kTimmBlended)}, as_bytes()},
           {{mix({Library::kV1, true, false}, ops::Blending::kTorchvision)}, as_bytes()},
           {{mix({Library::kV2, true, false}, ops::Blending::kTimm)}, as_bytes()},
           {{effects}, as_bytes()},
           {{pad(Padding::kConstant), blur}, as_bytes()},
           {{pad(Padding::kReflect), erase}, normalised<Formula::kFloat16>(true, true)}}};
}

// The ops that only lazy images use, and box blurs of each size that has a kernel of its own.
Plan lazy_plan() {
  const auto box_blur = [](double sigma) {
    return make_op(ops::Adjust{"", {}, Effect::kBoxBlur, sigma, {Library::kV1, false, false}});
  };
  std::vector<uint8_t> table(kRgb * 256);
  for (size_t i = 0; i < table.size(); ++i) table[i] = static_cast<uint8_t>(i * i / 7);
  const Op convolve = make_op(ops::Convolve{{0.25f, 0.5f, 0.25f}, {0.1f, 0.2f, 0.4f, 0.2f, 0.1f}});
  const Op box =
      make_op(ops::ResizeBox{{67, 50}, {1.5f, 0, 70.25f, 33}, Filter::kLanczos, kPillow});
  return {{make_op(ops::Resize{{81, 37}, Filter::kBilinear, kPillow})},
          {{{box_blur(0.7), box_blur(2), box_blur(3), box_blur(9)}, as_bytes()},
           {{convolve, make_op(ops::Transpose{2})}, normalised<Formula::kFloat32>(true, true)},
           {{box, make_op(ops::PointTable{table})}, normalised<Formula::kFloat32>(false, true)}}};
}

// A policy picks its effects by chance, so each kind of warp also has a view of its own.
Plan warping_plan() {
  Plan plan{{crop({70, 35}, {Filter::kBilinear})}, {}};
  for (const bool tensor : {false, true}) {
    const Reference reference{tensor ? Library::kV2 : Library::kTimm, tensor, false};
    for (const Filter filter : {Filter::kNearest, Filter::kBilinear, Filter::kBicubic}) {
      if (tensor && filter == Filter::kBicubic) continue;
      const ops::WarpStyle style{filter, Colour{1, 2, 3}, reference};
      plan.views.push_back({{make_op(ops::RandomPerspective{1, 0.5, style})}, as_bytes()});
      for (ops::Augmentation warp : all_effects(reference)) {
        if (warp.effect != Effect::kRotate && warp.effect != Effect::kShearX) continue;
        warp.filters = {filter};
        plan.views.push_back({{make_op(ops::RandAugment{"", {warp}, {}, 1})}, as_bytes()});
      }
    }
  }
  return plan;
}

std::vector<Plan> make_plans() {
  const Op mirror = make_op(ops::Flip{true, 0.5}), upside_down = make_op(ops::Flip{false, 0.5});
  const Filters linear{Filter::kBilinear}, cubic{Filter::kBicubic};
  const Op shrink = make_op(ops::Resize{{13, 7}, Filter::kBilinear, kPillow});
  const Op as_torch = make_op(ops::Resize{{50, 61}, Filter::kBicubic, Resampling::kTorch});
  const Op shorter = make_op(ops::ResizeShorterSide{128, {}, Filter::kBilinear, kPillow});
  const View views[] = {
      {{}, as_bytes()},
      {{crop({224, 224}, linear), mirror}, normalised<Formula::kFloat32>(false, true)},
      {{crop({97, 33}, cubic), upside_down}, normalised<Formula::kFloat16>(true, true)},
      {{mirror, crop({31, 170}, cubic)}, normalised<Formula::kBfloat16>(false, true)},
      {{as_torch, shrink}, normalised<Formula::kFloat32>(true, false)},
      {{shorter, make_op(ops::CenterCrop{{140, 100}, {}})}, as_bytes(true)},
  };
  std::vector<Plan> plans{augmenting_plan(), lazy_plan(), warping_plan()};
  for (const View& view : views) plans.push_back({{}, {view}});
  return plans;
}

// Each view is written, normalised again if it is of floats, and mixed with an image of zeros.
uint64_t digest_of(const Kernels& kernels, PlanRunner& result, const Plan& plan) {
  uint64_t digest = 0;
  for (size_t view = 0; view < plan.views.size(); ++view) {
    const OutputFormat& format = *plan.views[view].output;
    std::vector<uint8_t> output(format.image_bytes(result.size(view)));
    result.write(view, format, output.data());
    digest = extend_key(digest, kernels.digest(output).low);
    if (format.type == ItemType::kFloat32) {
      auto* const values = reinterpret_cast<float*>(output.data());
      kernels.normalize_floats(values, output.size() / (kRgb * sizeof(float)), format.channels_last,
                               kMean, kDeviation, values);
    }
    const std::vector<uint8_t> zeros(output.size());
    kernels.mix_items(format.type, zeros.data(), 0.3, output.size() / format.item_bytes(),
                      output.data());
    digest = extend_key(digest, kernels.digest(output).low);
  }
  return digest;
}

uint64_t render(const Kernels& kernels, Bytes file, uint64_t position) {
  static const std::vector<Plan> plans = make_plans();
  uint64_t result = 0;
  for (const Plan& plan : plans) {
    // A new one each time, so that no buffer is larger than it has to be.
    const auto renderer = std::make_unique<Renderer>(kernels, nullptr, 1 << 24);
    const auto add = [&](const ImageSource& source) {
      PlanRunner& views = renderer->render(source, plan, {1, 2, position});
      result = extend_key(result, digest_of(kernels, views, plan));
    };
    // Any bytes will do for pixels in memory: packed, in planes, or grey.
    const int rows = static_cast<int>(std::min<size_t>(file.size() / 213, 40));
    const PixelView layouts[] = {{file.data(), {71, rows}, kRgb, 213, 3, 1},
                                 {file.data(), {71, rows}, kRgb, 71, 1, 71 * rows},
                                 {file.data(), {71, rows}, 1, 71, 1, 0}};
    add({.pixels = layouts[position % 3]});
    add({.encoded = {file}});
    if (&plan != &plans.front()) continue;
    StageClock clock;
    Counters counters;
    DecoderContext context{kernels, clock, counters, nullptr};
    Decoders decoders(context);
    const int number = Decoders::choose(file);
    decoders[number].open({file}, false);
    add({.encoded = {decoders[number].repack()}, .repacked_by = number});
  }
  return result;
}

// Takes any bytes for a PNG file's filtered rows, since this program has no library to inflate one.
uint64_t unfiltered(const Kernels& kernels, Bytes file, Random random) {
  uint64_t result = 0;
  for (int pixel_bytes = 1; pixel_bytes <= 4; ++pixel_bytes) {
    Buffer<uint8_t> buffer;
    const ptrdiff_t bytes = pixel_bytes * (1 + random.below(70));
    const int count = 1 + random.below(40);
    const std::span<uint8_t> data(buffer.reserve((bytes + 1) * count), (bytes + 1) * count);
    for (size_t i = 0; i < data.size(); ++i)
      data[i] = i % (bytes + 1) ? file[i % file.size()] : random.below(5);
    png::unfilter(kernels, {data.data(), bytes, count}, pixel_bytes);
    result = extend_key(result, kernels.digest(data).low);
  }
  return result;
}

// The store never hands out a wrong index, but memory safety must not rest on a hash.
template <class Bands>
void decode_with_wrong_index(const Kernels& kernels, const jpeg::Header& header, Random random) {
  jpeg::SeekIndex index;
  const auto bands = std::make_unique<Bands>(header, kernels, index);
  bands->prepare();
  index.lay_out(header, header.scan.size() / 25);
  bands->start_index();
  bands->finish_index();
  bands->prepare();  // It then no longer holds what the first read decoded.
  const std::span<uint8_t> bytes = index.bytes();
  for (int i = 0; i < 8; ++i) bytes[random.below(bytes.size())] ^= 1 << random.below(8);

  StageClock clock;
  jpeg::WindowReader decoder(kernels, clock);
  Buffer<uint8_t> pixels;
  try {
    decoder.open(*bands, Box::whole(header.size));
    decoder.read(allocate_image(pixels, header.size, decoder.channels()));
  } catch (const Declined&) {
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
      const uint64_t made =
          extend_key(render(kernels, file, i), unfiltered(kernels, file, Random(i)));
      std::printf("%016llx\n", static_cast<unsigned long long>(made));
      const jpeg::Header header = jpeg::parse_header(file);
      header.is_progressive()
          ? decode_with_wrong_index<jpeg::ProgressiveBands>(kernels, header, Random(i))
          : decode_with_wrong_index<jpeg::SequentialBands>(kernels, header, Random(i));
    } catch (const Declined& declined) {
      std::printf("declined: %s\n", declined.reason);
    }
  }
}
