#include "cache/checksums.h"

#include <algorithm>
#include <cstring>

#include "base/file.h"

namespace stoker {

uint64_t block_checksum(int64_t key, uint64_t block, Bytes data) {
  // Every instruction set gives the same digest.
  static const Kernels& kernels = kernels_for(instruction_sets().front());
  return make_key({uint64_t(key), block, kernels.digest(data).low});
}

std::optional<Bytes> read_checksummed(int descriptor, uint64_t file_size, int64_t key,
                                      int64_t offset, int64_t length, Buffer<uint8_t>& buffer) {
  constexpr uint64_t kSum = sizeof(uint64_t);
  const uint64_t sums = kSum * divide_up(file_size, kChecksumBlock + kSum);
  if (file_size <= sums) return std::nullopt;
  const uint64_t size = file_size - sums, count = length < 0 ? size : length;
  if (uint64_t(offset) > size || count > size - offset) return std::nullopt;

  const uint64_t first = offset / kChecksumBlock, begin = first * kChecksumBlock;
  const uint64_t bytes = std::min(size, round_up(offset + count, kChecksumBlock)) - begin;
  const uint64_t blocks = divide_up(bytes, kChecksumBlock);
  uint8_t* const data = buffer.reserve(bytes + blocks * kSum);
  if (!read_at(descriptor, begin, data, bytes) ||
      !read_at(descriptor, size + first * kSum, data + bytes, blocks * kSum))
    return std::nullopt;
  for (uint64_t i = 0; i < blocks; ++i) {
    const uint64_t start = i * kChecksumBlock;
    const Bytes block(data + start, std::min(kChecksumBlock, bytes - start));
    const uint64_t expected = block_checksum(key, first + i, block);
    if (std::memcmp(data + bytes + i * kSum, &expected, kSum) != 0) return std::nullopt;
  }
  return Bytes(data + (offset - begin), count);
}

}  // namespace stoker
