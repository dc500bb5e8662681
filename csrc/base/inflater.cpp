#include "base/inflater.h"

#include <dlfcn.h>

#include <cstdlib>

namespace stoker {
namespace {

// The part of libdeflate's interface that is used, as it has been since release 1.19.
struct Libdeflate {
  struct Options {
    size_t size = sizeof(Options);
    void* (*allocate)(size_t) = std::malloc;
    void (*free)(void*) = std::free;
  };
  // It returns 0 on success.
  using Decompress = int (*)(void* decompressor, const void* from, size_t from_bytes, void* to,
                             size_t room, size_t* written);

  void* (*allocate)(const Options*);
  void (*free)(void* decompressor);
  Decompress raw, zlib;
};

std::optional<Libdeflate> libdeflate;

}  // namespace

void Inflater::load(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);  // It is never closed.
  const auto find = [library]<class Function>(const char* name, Function& function) {
    function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
    return function != nullptr;
  };
  Libdeflate found;
  if (find("libdeflate_alloc_decompressor_ex", found.allocate) &&
      find("libdeflate_free_decompressor", found.free) &&
      find("libdeflate_deflate_decompress", found.raw) &&
      find("libdeflate_zlib_decompress", found.zlib))
    libdeflate = found;
}

bool Inflater::is_available() { return libdeflate.has_value(); }

std::optional<size_t> Inflater::inflate(Wrapper wrapper, Bytes from, std::span<uint8_t> to) {
  if (!libdeflate) return std::nullopt;
  if (!decompressor_) {
    // The allocator is named, since the wheel could set one for the process that needs the GIL.
    const Libdeflate::Options options;
    decompressor_.reset(libdeflate->allocate(&options));
    if (!decompressor_) throw std::bad_alloc();
  }
  const Libdeflate::Decompress decompress = wrapper == kZlib ? libdeflate->zlib : libdeflate->raw;
  size_t written;
  if (decompress(decompressor_.get(), from.data(), from.size(), to.data(), to.size(), &written))
    return std::nullopt;
  return written;
}

void Inflater::Free::operator()(void* decompressor) const { libdeflate->free(decompressor); }

}  // namespace stoker
