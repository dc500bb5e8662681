// Plans, and the rendering of single images on the caller's thread.

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "bindings/arrays.h"
#include "bindings/released_gil.h"
#include "engine/renderer.h"
#include "pixels/planes.h"

namespace stoker {
namespace {

// A mean and a standard deviation for each channel.
using Normalisation = std::pair<PerChannel, PerChannel>;

// Fitting a formula to a table takes far longer than making a plan, so plans share their outputs.
struct Output {
  Output(int channels, nb::handle dtype, bool channels_last, bool leaves_floats,
         const nb::bytes& table, Normalisation guess, Normalisation after_erasing) {
    if (channels != 1 && channels != kRgb)
      throw std::invalid_argument("an output has one or three channels");
    OutputFormat made;
    made.channels = channels;
    made.channels_last = channels_last;
    made.leaves_floats = leaves_floats;
    made.type = read_item_type(dtype);
    std::tie(made.patch_mean, made.patch_deviation) = after_erasing;
    if (table.size() > 0 && !leaves_floats)
      made.set_table(to_bytes(table), guess.first, guess.second);
    format = std::make_shared<const OutputFormat>(std::move(made));
  }

  std::shared_ptr<const OutputFormat> format;
};

// Each view is a pair of its ops and its Output.
void make_plan(Plan* plan, nb::handle shared, nb::handle views) {
  Plan made{read_ops(shared), {}};
  for (nb::handle view : views)
    made.views.push_back({read_ops(view[0]), nb::cast<const Output&>(view[1]).format});
  if (made.views.empty()) throw std::invalid_argument("a plan needs a view");
  new (plan) Plan(std::move(made));
}

// An image file whose headers have been read.
struct OpenFile : FileInfo {
  nb::bytes bytes;
  CacheKey cache_key;
  bool counted = false;  // Its hit or miss of the index and of the cache has been counted.
};

// A Renderer for Python to call, one image at a time.
class CallerRenderer {
 public:
  using Key = std::optional<std::pair<int64_t, uint64_t>>;

  CallerRenderer(const std::string& simd, IndexStore* index_store, int64_t max_pixels,
                 CacheStore* cache, int level)
      : renderer_(kernels_for(simd), index_store, max_pixels, {cache, CacheEntry::Form(level)}) {
    if (cache && (level < 0 || level >= CacheEntry::kViews))
      throw std::invalid_argument("single images cannot be cached at this level");
  }

  // Returns the views, or None if the file has to be decoded by Pillow.
  nb::object render_file(const Plan& plan, uint64_t seed, const nb::bytes& file, int64_t max_pixels,
                         bool upright, Key key) {
    const InUse in_use(busy_);
    open_file_.reset();
    renderer_.set_max_pixels(max_pixels);
    renderer_.clock().start(kRead);
    const CacheKey cache_key = to_cache_key(key);
    ImageSource source{.encoded = {to_bytes(file)}};
    return render(plan, seed, [&] {
      uint64_t version;
      if (const auto entry = renderer_.look_up(cache_key, {}, version))
        source = ImageSource::of(*entry);
      source.upright = upright;
      return source;
    });
  }

  // `file` is empty, or the one that `render_file` has just declined.
  nb::object render_pixels(const Plan& plan, uint64_t seed, const Pixels& pixels,
                           const nb::bytes& file) {
    const InUse in_use(busy_);
    renderer_.clock().start(kAugment, false);
    const ImageSource source{.encoded = {to_bytes(file)}, .pixels = to_view(pixels)};
    source.encoded.file.empty() ? renderer_.cache().cancel() : open_file_.reset();
    return render(plan, seed, [&] { return source; });
  }

  // Returns an OpenFile, or None if the file is left to Pillow.
  nb::object open_file(const nb::bytes& bytes, int64_t max_pixels, Key key) {
    const InUse in_use(busy_);
    open_file_.reset();
    renderer_.set_max_pixels(max_pixels);
    renderer_.clock().start(kRead);
    FileInfo info;
    // Headers take less time than it can take to get the GIL back.
    if (!succeeds([&] { info = renderer_.open_file(to_bytes(bytes)); })) return nb::none();
    is_checked_ = false;
    return open_file_ = nb::cast(OpenFile{info, bytes, to_cache_key(key)});
  }

  bool check(nb::handle_t<OpenFile> file) {
    const InUse in_use(busy_);
    if (open_file_.is(file) && is_checked_) return true;
    return with_checked_file(file, [] {});
  }

  // Returns the views, or None if the file is left to Pillow.
  nb::object render_open(const Plan& plan, uint64_t seed, nb::handle_t<OpenFile> file) {
    const InUse in_use(busy_);
    std::vector<OwnedImage> images;
    const bool rendered = with_checked_file(
        file, [&] { images = copy_views(renderer_.render_open_file(plan, {seed, 0, 0}), plan); });
    return rendered ? to_list(std::move(images), plan) : nb::none();
  }

  // `source` is an OpenFile or an array. Returns false if the file is left to Pillow.
  bool render_into(nb::handle source, nb::handle ops, const Output& output, uintptr_t address,
                   size_t bytes, uint64_t seed) {
    const InUse in_use(busy_);
    const Plan plan{{}, {{read_ops(ops), output.format}}};
    const auto write = [&](PlanRunner& result) {
      const size_t needed = output.format->image_bytes(result.size(0));
      if (bytes != needed) {
        throw std::invalid_argument("the result has " + std::to_string(needed) +
                                    " bytes, and the buffer " + std::to_string(bytes));
      }
      renderer_.clock().enter(kOutput);
      result.write(0, *output.format, reinterpret_cast<void*>(address));
    };
    if (nb::isinstance<OpenFile>(source))
      return with_checked_file(source,
                               [&] { write(renderer_.render_open_file(plan, {seed, 0, 0})); });
    const auto pixels = nb::cast<Pixels>(source, false);
    const ImageSource image{.pixels = to_view(pixels)};
    renderer_.clock().start(kAugment, false);
    renderer_.cache().cancel();
    return succeeds([&] {
      const ReleasedGil release;
      write(renderer_.render(image, plan, {seed, 0, 0}));
    });
  }

  // Returns the file's values as H x W x C, or None if it is left to Pillow.
  nb::object stored_values(const nb::bytes& file, int64_t max_pixels) {
    const InUse in_use(busy_);
    open_file_.reset();
    renderer_.set_max_pixels(max_pixels);
    renderer_.clock().start(kRead);
    const Bytes bytes = to_bytes(file);
    StoredValues values;
    std::unique_ptr<uint8_t[]> copy;
    const bool decoded = succeeds([&] {
      const ReleasedGil release;
      values = renderer_.stored_values(bytes);
      const PixelView& from = values.pixels;
      const size_t row = from.size.width * from.column_stride;
      copy.reset(new uint8_t[row * from.size.height]);
      for (int y = 0; y < from.size.height; ++y) std::memcpy(&copy[y * row], from.at(0, y), row);
    });
    if (!decoded) return nb::none();
    const Size size = values.pixels.size;
    const nb::capsule owner(copy.get(),
                            [](void* memory) noexcept { delete[] static_cast<uint8_t*>(memory); });
    return nb::cast(nb::ndarray<nb::numpy>(
        copy.release(), {size_t(size.height), size_t(size.width), size_t(values.pixels.channels)},
        owner, {}, values.item_bytes == 2 ? nb::dtype<uint16_t>() : nb::dtype<uint8_t>()));
  }

  // The result is empty if the file is declined, or gets no index.
  nb::bytes index_to_store(const nb::bytes& encoded) {
    const InUse in_use(busy_);
    open_file_.reset();
    const Bytes file = to_bytes(encoded);
    std::vector<uint8_t> index;
    try {
      const ReleasedGil release;
      index = renderer_.index_to_store(file);
    } catch (const Declined&) {
    }
    return nb::bytes(index.data(), index.size());
  }

  void set_index_store(IndexStore* store) {
    const InUse in_use(busy_);
    renderer_.set_index_store(store);
  }

  Counters take_counters() {
    const InUse in_use(busy_);
    return renderer_.take_counters();
  }

  const char* declined() const { return declined_; }

 private:
  // The scratch memory is used without the GIL, so a second thread would corrupt it.
  struct InUse {
    explicit InUse(std::atomic<bool>& flag) : busy(flag) {
      if (busy.exchange(true))
        throw std::runtime_error("a render context cannot be used by two threads at once");
    }
    ~InUse() { busy = false; }
    std::atomic<bool>& busy;
  };

  static CacheKey to_cache_key(Key key) {
    return key ? CacheKey{key->first, key->second} : CacheKey{};
  }

  // Runs `work` and stops the clock. Returns false if a file was declined.
  template <class Work>
  bool succeeds(Work work) {
    struct StopClock {
      StageClock& clock;
      ~StopClock() { clock.stop(); }
    } const stop{renderer_.clock()};
    try {
      work();
    } catch (const Declined& declined) {
      declined_ = declined.reason;
      return false;
    }
    return true;
  }

  // Runs `work` without the GIL, once `object` is the renderer's open file and has been checked.
  template <class Work>
  bool with_checked_file(nb::handle object, Work work) {
    OpenFile& file = nb::cast<OpenFile&>(object);
    const bool is_open = open_file_.is(object), is_checked = is_open && is_checked_;
    const bool counts = !std::exchange(file.counted, true);
    const Bytes bytes = to_bytes(file.bytes);
    open_file_.reset();  // After a failure, the decoder has to start again.
    renderer_.clock().start(kRead);
    is_checked_ = succeeds([&] {
      const ReleasedGil release;
      if (!is_open) {
        renderer_.set_max_pixels(int64_t{file.size.width} * file.size.height);
        renderer_.open_file(bytes);
      }
      if (!is_checked) renderer_.check_open_file(file.cache_key, counts);
      work();
    });
    if (is_checked_) open_file_ = nb::borrow(object);
    return is_checked_;
  }

  template <class FindSource>
  nb::object render(const Plan& plan, uint64_t seed, FindSource find_source) {
    std::vector<OwnedImage> images;
    const bool rendered = succeeds([&] {
      const ReleasedGil release;
      images = copy_views(renderer_.render(find_source(), plan, {seed, 0, 0}), plan);
    });
    return rendered ? to_list(std::move(images), plan) : nb::none();
  }

  std::vector<OwnedImage> copy_views(PlanRunner& result, const Plan& plan) {
    renderer_.clock().enter(kOutput);
    std::vector<OwnedImage> images;
    for (size_t view = 0; view < plan.views.size(); ++view)
      images.push_back(result.copy_out(view, *plan.views[view].output));
    return images;
  }

  static nb::object to_list(std::vector<OwnedImage> images, const Plan& plan) {
    nb::list views;
    for (size_t view = 0; view < images.size(); ++view)
      views.append(to_python(std::move(images[view]), *plan.views[view].output));
    return views;
  }

  Renderer renderer_;
  nb::object open_file_;  // The OpenFile that the renderer has open, if any.
  bool is_checked_ = false;
  const char* declined_ = "";
  std::atomic<bool> busy_ = false;
};

// `from` and `to` may be the same.
void normalize(const std::string& simd, uintptr_t from, uintptr_t to, size_t pixels, int channels,
               bool channels_last, const std::vector<float>& mean,
               const std::vector<float>& deviation) {
  if (channels < 1 || channels > 4 || std::ssize(mean) != channels ||
      std::ssize(deviation) != channels)
    throw std::invalid_argument("expected a mean and a deviation for each of 1 to 4 channels");
  const Kernels& kernels = kernels_for(simd);
  const ReleasedGil release;
  kernels.normalize_floats(reinterpret_cast<const float*>(from), pixels, channels_last, mean,
                           deviation, reinterpret_cast<float*>(to));
}

void copy_to_planes(const std::string& simd, uintptr_t from, uintptr_t to, size_t pixels) {
  const Kernels& kernels = kernels_for(simd);
  const ReleasedGil release;
  run_vectorised<split_floats>(kernels, reinterpret_cast<const float*>(from), pixels,
                               reinterpret_cast<float*>(to));
}

}  // namespace

ItemType read_item_type(nb::handle dtype) {
  // They are in the order of ItemType, whose last value is for any other.
  constexpr std::string_view kNames[] = {"torch.uint8", "torch.float16", "torch.bfloat16",
                                         "torch.float32", "torch.float64"};
  return static_cast<ItemType>(std::ranges::find(kNames, nb::str(dtype).c_str()) - kNames);
}

void bind_rendering(nb::module_& module) {
  using namespace nb::literals;
  module.def("has_decoder",
             [](const nb::bytes& file) { return Decoders::has_native(to_bytes(file)); });
  nb::class_<Output>(module, "Output")
      .def(nb::init<int, nb::handle, bool, bool, const nb::bytes&, Normalisation, Normalisation>(),
           "channels"_a, "dtype"_a, "channels_last"_a, "leaves_floats"_a, "table"_a, "guess"_a,
           "after_erasing"_a)
      .def_prop_ro("has_formula",
                   [](const Output& output) { return output.format->formula.has_value(); });
  nb::class_<Plan>(module, "Plan").def("__init__", &make_plan);
  nb::class_<Counters>(module, "Counters")
      .def_ro("index_hits", &Counters::index_hits)
      .def_ro("index_misses", &Counters::index_misses)
      .def_ro("cache_hits", &Counters::cache_hits)
      .def_ro("cache_misses", &Counters::cache_misses)
      .def_prop_ro("stage_seconds", &stage_seconds);
  nb::class_<OpenFile>(module, "OpenFile")
      .def_ro("data", &OpenFile::bytes)
      .def_prop_ro("width", [](const OpenFile& file) { return file.size.width; })
      .def_prop_ro("height", [](const OpenFile& file) { return file.size.height; })
      .def_ro("channels", &OpenFile::channels)
      .def_ro("has_metadata", &OpenFile::has_metadata)
      .def_ro("orientation", &OpenFile::orientation)
      .def_ro("format", &OpenFile::format)
      .def_ro("has_trailer", &OpenFile::has_trailer);
  module.def("normalize", &normalize);
  module.def("copy_to_planes", &copy_to_planes);
  nb::class_<CallerRenderer>(module, "Renderer")
      .def(nb::init<std::string, IndexStore*, int64_t, CacheStore*, int>(), "simd"_a,
           "index_store"_a.none(), "max_pixels"_a, "cache"_a.none() = nb::none(), "level"_a = 0,
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>())
      .def("render_file", &CallerRenderer::render_file)
      .def("render_pixels", &CallerRenderer::render_pixels)
      .def("open_file", &CallerRenderer::open_file, "file"_a, "max_pixels"_a,
           "cache_key"_a.none() = nb::none())
      .def("check", &CallerRenderer::check)
      .def("render_open", &CallerRenderer::render_open)
      .def("render_into", &CallerRenderer::render_into, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg() = 0)
      .def("stored_values", &CallerRenderer::stored_values)
      .def("index_to_store", &CallerRenderer::index_to_store)
      .def("set_index_store", &CallerRenderer::set_index_store, nb::keep_alive<1, 2>())
      .def("take_counters", &CallerRenderer::take_counters)
      .def_prop_ro("declined", &CallerRenderer::declined);
}

}  // namespace stoker
