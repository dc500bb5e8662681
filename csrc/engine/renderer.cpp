#include "engine/renderer.h"

#include <cstring>

#include "base/crc32.h"
#include "cache/checksums.h"

namespace stoker {
namespace {

// What a file's index may take, so that the whole store stays under 4% of the JPEG bytes.
size_t index_allowance(size_t file_bytes) {
  const size_t share = file_bytes * 39 / 1000;
  return share - std::min(share, IndexStore::kOverhead);
}

}  // namespace

Renderer::Renderer(const Kernels& kernels, IndexStore* store, Decoding decoding)
    : kernels_(kernels),
      store_(store),
      decoding_(decoding),
      sequential_(header_, kernels, index_),
      progressive_(header_, kernels, index_),
      packed_(kernels),
      decoder_(kernels, clock_),
      turner_(kernels),
      runner_(kernels, clock_) {}

Size Renderer::open_jpeg(const Encoded& encoded, bool upright) {
  clock_.enter(kTables);
  jpeg::IndexedBands& bands = read_headers(encoded.file);
  find_or_build_index(encoded, bands);
  bands_ = &bands;
  orientation_ = upright || decoding_.exif_orientation ? header_.metadata.orientation() : 1;
  return upright_size();
}

void Renderer::open_packed(Bytes coefficients) {
  orientation_ = packed_.read(coefficients);
  bands_ = &packed_;
}

Bytes Renderer::pack_opened() {
  clock_.enter(kHuffman);
  const Bytes coefficients = packer_.pack(*bands_, orientation_);
  open_packed(coefficients);
  return coefficients;
}

PlanRunner& Renderer::render_opened(const Plan& plan, SampleKey key) {
  clock_.enter(kResize);
  runner_.run(rows_of(runner_.prepare(plan, key, upright_size())));
  return runner_;
}

Image Renderer::decode_opened() {
  const Image image = allocate_image(whole_, upright_size());
  rows_of(Box::whole(image.size)).read(image);
  return image;
}

Image Renderer::copy_of(const PixelView& pixels) {
  const Image image = allocate_image(whole_, pixels.size);
  kernels_.read_pixels(pixels, 0, 0, image);
  return image;
}

RowReader& Renderer::rows_of(Box upright_window) {
  const auto open_stored = [this](Box window) -> RowReader& {
    decoder_.open(*bands_, window);
    return decoder_;
  };
  if (orientation_ == 1) return open_stored(upright_window);
  turner_.open(open_stored, Turn::of(orientation_), upright_size(), upright_window);
  return turner_;
}

PlanRunner& Renderer::render_pixels(const PixelView& pixels, const Plan& plan, SampleKey key) {
  clock_.enter(kResize);
  runner_.run(plan, key, pixels);
  return runner_;
}

std::vector<uint8_t> Renderer::sealed_index(Bytes file) {
  jpeg::IndexedBands& bands = read_headers(file);
  if (!lay_out_index(file)) return {};
  bands.build_index();
  const Bytes index = index_.bytes();
  const Digest own = index_checksum(kernels_, kernels_.digest(file), index);
  std::vector<uint8_t> sealed(sizeof own + index.size());
  std::memcpy(sealed.data(), &own, sizeof own);
  std::ranges::copy(index, sealed.begin() + sizeof own);
  return sealed;
}

jpeg::IndexedBands& Renderer::read_headers(Bytes file) {
  header_ = jpeg::parse_header(file);
  const Size size = header_.size;
  if (int64_t{size.width} * size.height > decoding_.max_pixels)
    throw jpeg::Declined{"more pixels than Pillow's limit"};
  jpeg::IndexedBands* bands = &sequential_;
  if (header_.is_progressive()) bands = &progressive_;
  bands->prepare();
  return *bands;
}

// False if the file is too small to afford keeping its index. It is then also quick to walk.
bool Renderer::lay_out_index(Bytes file) {
  const size_t allowance = index_allowance(file.size());
  index_.lay_out(header_, allowance);
  return index_.bytes().size() <= allowance;
}

void Renderer::find_or_build_index(const Encoded& encoded, jpeg::IndexedBands& bands) {
  clock_.enter(kLookUp);
  const bool stored = lay_out_index(encoded.file) && store_;
  const Digest digest = stored ? kernels_.digest(encoded.file) : Digest{};
  if (stored &&
      (take_index(digest, encoded.sealed_index) || store_->load(digest, index_.bytes()))) {
    ++counters_.index_hits;
    return;
  }
  clock_.enter(kIndex);
  // Content that has an index has been here before, so its checksum need not be taken again.
  if (encoded.checksum && crc32(encoded.file) != *encoded.checksum)
    throw jpeg::Declined{"wrong checksum"};
  bands.build_index();
  ++counters_.index_misses;
  if (stored) store_->save(digest, index_.bytes());
}

bool Renderer::take_index(Digest jpeg, Bytes sealed) {
  const std::span<uint8_t> index = index_.bytes();
  Digest found;
  if (sealed.size() != sizeof found + index.size()) return false;
  std::memcpy(&found, sealed.data(), sizeof found);
  std::ranges::copy(sealed.subspan(sizeof found), index.begin());
  return found == index_checksum(kernels_, jpeg, index);
}

Counters Renderer::take_counters() {
  counters_.nanoseconds = clock_.take();
  return std::exchange(counters_, {});
}

}  // namespace stoker
