// Groups for any CPU, with no intrinsics. This file also defines what each operation means.
//
// A group holds one 32-bit number for each of several bit streams that are decoded together. The
// compiler's operators do the arithmetic, and these functions do the rest.

constexpr int kGroupSize = 4;

using Group = uint32_t __attribute__((vector_size(16)));
using SignedGroup = int32_t __attribute__((vector_size(16)));

struct GroupPair {
  Group first, second;
};

// For each member i, the two numbers in the eight bytes at base + at[i].
template <class Unit>
STOKER_INLINE GroupPair gather(const Unit* base, const uint32_t* at) {
  using Wide = uint64_t __attribute__((vector_size(16)));
  uint64_t pairs[kGroupSize];
  STOKER_UNROLL
  for (int i = 0; i < kGroupSize; ++i) std::memcpy(&pairs[i], base + at[i], sizeof pairs[i]);
  const Group a = Group(Wide{pairs[0], pairs[1]}), b = Group(Wide{pairs[2], pairs[3]});
  return {Group{a[0], a[2], b[0], b[2]}, Group{a[1], a[3], b[1], b[3]}};
}

// Reverses the bytes of each member.
STOKER_INLINE Group swap_bytes(Group group) {
  const Group halves = group << 16 | group >> 16;
  return (halves << 8 & 0xFF00FF00) | (halves >> 8 & 0x00FF00FF);
}

// As >>, but for counts up to 32.
STOKER_INLINE Group shift_out(Group group, Group count) {
  return group >> count % 32 & Group(count < 32);
}

STOKER_INLINE Group choose(SignedGroup signs, Group if_negative, Group otherwise) {
  return signs < 0 ? if_negative : otherwise;
}

// A bit for each member that is negative.
STOKER_INLINE uint32_t sign_bits(SignedGroup group) {
  const Group bits = Group(group >> 31) & Group{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

// The number of bytes before the first that is 0xFF, or the size of a group if none is.
STOKER_INLINE int bytes_before_ones(Group group) {
  using Wide = uint64_t __attribute__((vector_size(16)));
  using Narrow = uint8_t __attribute__((vector_size(16)));
  const Wide found = Wide(Narrow(group) == 0xFF);
  return (found[0] ? std::countr_zero(found[0]) : 64 + std::countr_zero(found[1])) / 8;
}
