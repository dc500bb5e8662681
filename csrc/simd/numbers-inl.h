// Typed vectors over any of the layers, for kernels that read better with operators. The compiler
// maps them to the same registers as Vec, and a cast between any two costs nothing.

using U8s = uint8_t __attribute__((vector_size(kVectorBytes)));
using U16s = uint16_t __attribute__((vector_size(kVectorBytes)));
using I32s = int32_t __attribute__((vector_size(kVectorBytes)));
using U32s = uint32_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));

constexpr int kVectorWords = kVectorBytes / 2;
constexpr int kVectorFloats = kVectorBytes / 4;

STOKER_INLINE Floats load_floats(const float* from) { return Floats(load(from)); }

// Loads kVectorFloats bytes as floats, in order. It reads 16 bytes. On x86 this takes one shuffle
// within lanes, where a compiler's loop takes several slow ones across them.
STOKER_INLINE Floats load_as_floats(const uint8_t* from) {
  static constexpr auto kPlaces = [] {
    std::array<uint8_t, kVectorBytes> places;
    for (int i = 0; i < kVectorBytes; ++i) places[i] = i % 4 ? 128 : i / 4;
    return places;
  }();
  return __builtin_convertvector(I32s(shuffle(load_each_lane(from), load(&kPlaces))), Floats);
}

// 0, 1, 2 and so on.
STOKER_INLINE U8s byte_places() {
  static constexpr auto kPlaces = [] {
    std::array<uint8_t, kVectorBytes> places;
    for (int i = 0; i < kVectorBytes; ++i) places[i] = i;
    return places;
  }();
  return U8s(load(&kPlaces));
}

template <class T>
STOKER_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
STOKER_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// The unsigned words in one half of each lane.
template <int kHalf>
STOKER_INLINE Floats to_floats(U16s words) {
  return __builtin_convertvector(I32s(zip<2, kHalf>(Vec(words), splat16(0))), Floats);
}

// The same for signed words, times 2^16, which saves extending their signs.
template <int kHalf>
STOKER_INLINE Floats to_shifted_floats(U16s words) {
  return __builtin_convertvector(I32s(zip<2, kHalf>(splat16(0), Vec(words))), Floats);
}

// Undoes `to_floats`, truncating, and clipping to signed words.
STOKER_INLINE U16s to_words(Floats first, Floats second) {
  return U16s(pack_words(Vec(__builtin_convertvector(first, I32s)),
                         Vec(__builtin_convertvector(second, I32s))));
}

template <int kHalf>
STOKER_INLINE U16s to_words(U8s bytes) {
  return U16s(widen<kHalf>(Vec(bytes)));
}

// Clips, taking the words for signed.
STOKER_INLINE U8s to_bytes(U16s first, U16s second) {
  return U8s(pack_bytes(Vec(first), Vec(second)));
}

// At most `count` bytes. Working in place, a whole vector could reach into the next line.
STOKER_INLINE void store_first(uint8_t* to, Vec v, int count) {
  if (count >= kVectorBytes) return store(to, v);
  uint8_t bytes[kVectorBytes];
  store(bytes, v);
  std::memcpy(to, bytes, count);
}
