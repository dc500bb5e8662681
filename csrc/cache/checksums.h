#pragma once

#include <optional>

#include "base/buffer.h"
#include "base/digest.h"
#include "base/random.h"
#include "simd/kernels.h"

namespace stoker {

// Returns the checksum that ties a seek index to its JPEG, and is stored in front of it. Packs keep
// theirs for ever, so a change to the checkpoints or their spacing has to change this too.
inline Digest index_checksum(const Kernels& kernels, Digest jpeg, Bytes index) {
  const Digest own = kernels.digest(index);
  return {make_key({jpeg.low, own.low}), make_key({jpeg.high, own.high})};
}

// A checksummed file is its data, followed by a 64-bit checksum for each block of that. Unpacked
// containers and copies of remote samples are stored so. The checksums depend on a key, which
// tells the file from any other.
constexpr uint64_t kChecksumBlock = 8192;

uint64_t block_checksum(int64_t key, uint64_t block, Bytes data);

// Reads a range of a checksummed file's data into `buffer`, or all of it if `length` is negative.
// Returns nothing if the file is damaged, too short or has another key.
std::optional<Bytes> read_checksummed(int descriptor, uint64_t file_size, int64_t key,
                                      int64_t offset, int64_t length, Buffer<uint8_t>& buffer);

}  // namespace stoker
