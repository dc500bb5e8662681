#pragma once

#include <cstdint>

#define STOKER_INLINE inline __attribute__((always_inline))
#define STOKER_PRAGMA(text) _Pragma(#text)

#define STOKER_AVX2_FEATURES "avx2,bmi,bmi2,fma,movbe,popcnt"
#define STOKER_AVX512_FEATURES \
  "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi,bmi2,fma,movbe,popcnt"

// Functions between BEGIN and END may use the named CPU features. Marking functions, instead of
// passing -m flags for the file, keeps those instructions out of the standard library's inline
// functions, of which the linker would pick any one copy for the whole program.
#if defined(__clang__)
#define STOKER_UNROLL _Pragma("unroll")
#define STOKER_KEEP_LOOP
#define STOKER_TARGET_BEGIN(features) \
  STOKER_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define STOKER_TARGET_END _Pragma("clang attribute pop")
#else
#define STOKER_UNROLL _Pragma("GCC unroll 16")
#define STOKER_KEEP_LOOP _Pragma("GCC unroll 1")
#define STOKER_TARGET_BEGIN(features) \
  _Pragma("GCC push_options") STOKER_PRAGMA(GCC target(features))
#define STOKER_TARGET_END _Pragma("GCC pop_options")
#endif

namespace stoker {

// The two factors of a dot product, laid out so that one 32-bit broadcast loads them.
struct alignas(4) WordWeights {
  int16_t first, second;
};

struct alignas(4) ByteWeights {
  constexpr ByteWeights() = default;
  constexpr ByteWeights(int a, int b)
      : first(static_cast<int8_t>(a)),
        second(static_cast<int8_t>(b)),
        first_again(first),
        second_again(second) {}

  int8_t first = 0, second = 0, first_again = 0, second_again = 0;
};

}  // namespace stoker
