#pragma once

#include <cstdint>
#include <filesystem>

namespace stoker {

// How many more bytes `file` may take, at most `wanted`, so that the index files in its folder stay
// within `budget` and the disk does not fill up. To make room it deletes those that have gone
// unused the longest, but none that a loader has open.
uint64_t make_room(const std::filesystem::path& file, uint64_t wanted, uint64_t budget);

}  // namespace stoker
