#pragma once

// All that the *-inl.h files use. They are included inside a namespace and a target region, so they
// cannot include headers themselves.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <tuple>
#include <utility>
#include <vector>

#include "base/random.h"
#include "jpeg/blocks.h"
#include "jpeg/header.h"
#include "jpeg/huffman_tables.h"
#include "jpeg/packed.h"
#include "jpeg/scan_data.h"
#include "jpeg/seek_index.h"
#include "jpeg/streams.h"
#include "jpeg/symbols.h"
#include "pixels/adjustment.h"
#include "pixels/blur.h"
#include "pixels/border.h"
#include "pixels/output.h"
#include "pixels/taps.h"
#include "pixels/warp.h"
#include "simd/kernels.h"
#include "simd/portability.h"

static_assert(std::endian::native == std::endian::little);
