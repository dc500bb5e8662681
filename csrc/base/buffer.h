#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>  // Its macros do nothing unless the sanitizer is on.
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace stoker {

using Bytes = std::span<const uint8_t>;

// The widest vector of any instruction set, in bytes.
constexpr int kMaxVector = 64;
constexpr int kCacheLine = 64;

template <class T>
constexpr T divide_up(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return divide_up(value, step) * step;
}

// Aligned, uninitialised scratch memory that is kept from one sample to the next.
// It has a margin at both ends, so kernels work in whole vectors and need no tail loops.
// Under AddressSanitizer, any access beyond the margins of the last `reserve` is an error, however
// large the allocation behind it is.
template <class T>
class Buffer {
 public:
  // Makes room for `count` elements. Earlier contents may be lost.
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
    // One giant photo must not pin its memory for the rest of the run.
    const bool wasteful = capacity_ > kAlwaysKept && bytes < capacity_ / 4;
    if (!memory_ || bytes > capacity_ || wasteful) {
      memory_.reset();
      capacity_ = bytes + bytes / 8;
      memory_.reset(static_cast<uint8_t*>(operator new(capacity_ + 2 * kMargin, kAlignment)));
    }
    ASAN_UNPOISON_MEMORY_REGION(memory_.get(), bytes + 2 * kMargin);
    ASAN_POISON_MEMORY_REGION(memory_.get() + bytes + 2 * kMargin, capacity_ - bytes);
    return data();
  }

  T* data() const { return reinterpret_cast<T*>(memory_.get() + kMargin); }

  static constexpr size_t kMargin = 4 * kMaxVector;  // In bytes.

 private:
  static constexpr size_t kAlwaysKept = 8 << 20;
  static constexpr std::align_val_t kAlignment{kMaxVector};

  struct Free {
    void operator()(uint8_t* memory) const { operator delete(memory, kAlignment); }
  };

  std::unique_ptr<uint8_t, Free> memory_;
  size_t capacity_ = 0;
};

}  // namespace stoker
