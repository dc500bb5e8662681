#include "engine/batch.h"

#include <stdexcept>

namespace stoker {
namespace {

// A task reads and writes this much in all, which is about a tenth of a millisecond of work.
constexpr size_t kBytesPerTask = 1 << 19;

}  // namespace

Batch::Batch(SampleKey first, std::vector<Input> inputs, Outputs outputs)
    : first_(first),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      samples_per_task_(task_size()),
      images_(outputs_.empty() ? size() : 0),
      versions_(size()),
      image_sizes_(size()),
      orientations_(size()),
      notes_(size()),
      fields_(size()) {
  for (const Input& input : inputs_) {
    if (!input.plan) throw std::invalid_argument("each sample needs a plan");
    if (!outputs_.empty() && outputs_.size() != input.plan->views.size())
      throw std::invalid_argument("each view needs an output");
  }
}

void Batch::mix_when_done(std::vector<Blend> blends, Size size) {
  const OutputFormat& format = *plan(0).views[0].output;
  if (outputs_.size() != 1 || format.type == ItemType::kOther ||
      blends.size() * format.image_bytes(size) != outputs_[0].size())
    throw std::invalid_argument("only one view of floats or bytes can be mixed");
  blends_ = std::move(blends);
  mixed_size_ = size;
}

Field& Batch::add_field(size_t slot, Field::Content content) {
  return *fields_.at(slot).emplace_back(std::make_unique<Field>(std::move(content)));
}

size_t Batch::task_size() const {
  const auto in_memory = [](const Input& input) { return input.pixels.data != nullptr; };
  if (inputs_.empty() || outputs_.empty() || !std::ranges::all_of(inputs_, in_memory)) return 1;
  const PixelView& input = inputs_[0].pixels;
  size_t bytes = size_t(input.size.width) * input.size.height * input.channels;
  for (const std::span<uint8_t> output : outputs_) bytes += output.size() / size();
  return std::clamp<size_t>(kBytesPerTask / bytes, 1, 64);
}

std::optional<Encoded> Batch::read(size_t slot, Reader& reader) {
  const Input& input = inputs_[slot];
  if (!input.encoded.empty()) return Encoded{input.encoded};
  if (input.path.empty()) return std::nullopt;
  uint64_t version = 0;
  const std::optional<Encoded> encoded = reader.read(input.path, input.span, version);
  versions_[slot] = version;
  if (!encoded || !input.image_part) return encoded;
  const auto [start, stop] = *input.image_part;
  const Bytes all = encoded->file;
  if (start > stop || stop > all.size()) return std::nullopt;
  const auto* text = reinterpret_cast<const char*>(all.data());
  notes_[slot].assign(text, start).append(text + stop, all.size() - stop);
  return Encoded{all.subspan(start, stop - start)};
}

std::optional<CacheEntry> Batch::look_up(size_t slot, Renderer& renderer) {
  const Input& input = inputs_[slot];
  uint64_t version = 0;
  const std::optional<CacheEntry> entry = renderer.look_up(input.cache_key, input.path, version);
  if (entry) {
    versions_[slot] = version;
    notes_[slot].assign(entry->note.begin(), entry->note.end());
  }
  return entry;
}

std::span<uint8_t> Batch::output(size_t slot, size_t view) const {
  const size_t bytes = outputs_[view].size() / size();
  return outputs_[view].subspan(slot * bytes, bytes);
}

void Batch::store_views(size_t slot, CacheClient& cache) const {
  if (outputs_.empty() || !cache.wants(CacheEntry::kViews, output(slot, 0).size())) return;
  std::vector<Bytes> views;
  for (size_t view = 0; view < outputs_.size(); ++view) views.push_back(output(slot, view));
  cache.store_views(image_sizes_[slot], views);
}

void Batch::write_views(size_t slot, const CacheEntry& entry) {
  Bytes rest = entry.data;
  for (size_t view = 0; view < outputs_.size(); ++view) {
    const std::span<uint8_t> to = output(slot, view);
    if (rest.size() < to.size()) throw std::logic_error("a cached sample does not fit its batch");
    std::ranges::copy(rest.first(to.size()), to.begin());
    rest = rest.subspan(to.size());
  }
  image_sizes_[slot] = entry.size;
}

void Batch::write(size_t slot, PlanRunner& result, BlockPool& memory) {
  image_sizes_[slot] = result.image_size();
  for (size_t view = 0; view < plan(slot).views.size(); ++view) {
    const OutputFormat& format = *plan(slot).views[view].output;
    const size_t bytes = format.image_bytes(result.size(view));
    if (outputs_.empty()) {
      images_[slot].resize(view + 1);
      images_[slot][view] = {result.size(view), memory.allocate(bytes)};
      result.write(view, format, images_[slot][view].data.get());
    } else if (bytes * size() == outputs_[view].size()) {
      result.write(view, format, &outputs_[view][slot * bytes]);
    } else {
      throw std::logic_error("a sample does not fit its batch");
    }
  }
}

void Batch::finish_samples(size_t count, const Kernels& kernels, StageClock& clock) {
  if (blends_.empty() || (finished_ += count) < size() || failed_) return;
  clock.enter(kMix);
  const OutputFormat& format = *plan(0).views[0].output;
  const Layout layout{format.channels, mixed_size_, format.channels_last};
  mix_batch(kernels, blends_, layout, format.type, outputs_[0]);
}

OwnedImage Batch::take_image(size_t slot, size_t view) {
  return std::move(images_.at(slot).at(view));
}

bool Batch::is_stale() const {
  const auto has_changed = [](uint64_t version, const std::string& path) {
    return version != 0 && version != version_of(path);
  };
  for (size_t slot = 0; slot < size(); ++slot) {
    if (has_changed(versions_[slot], inputs_[slot].path)) return true;
    for (const auto& field : fields_[slot]) {
      if (has_changed(field->version, field->path)) return true;
    }
  }
  return false;
}

}  // namespace stoker
