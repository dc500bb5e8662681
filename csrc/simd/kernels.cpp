#include "simd/kernels.h"

#include <stdexcept>

namespace stoker {

namespace plain {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace {

#if defined(__x86_64__)
// Every CPU with these two also has the other features that avx2.cpp asks for.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }

bool has_avx512() {
#if defined(STOKER_EMULATE_AVX512)
  return true;
#else
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
}
#endif

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  if (has_avx512()) sets.push_back(&avx512::kKernels);
  if (has_avx2()) sets.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
  sets.push_back(&neon::kKernels);
#endif
  sets.push_back(&plain::kKernels);
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : supported()) names.push_back(set->name);
  return names;
}

const Kernels& kernels_for(std::string_view name) {
  for (const Kernels* set : supported()) {
    if (set->name == name) return *set;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + std::string(name));
}

}  // namespace stoker
