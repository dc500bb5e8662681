// A filtered byte depends on the bytes to its left and above it, so a row cannot be done a vector
// at a time. Sixteen rows can, if each lags one pixel behind the row above: the bytes of such a
// diagonal depend only on earlier diagonals. A transpose turns 16 diagonals into 16 vectors.
//
// The vectors are the compiler's own, with 16 bytes on every instruction set. A diagonal moves down
// by one row at each step, which is one instruction only within 16 bytes.

#include "png/unfilter.h"

#include <cstdlib>

#include "simd/vectorised.h"

namespace stoker::png {
namespace {

enum RowFilter : uint8_t { kNone, kSub, kUp, kAverage, kPaeth };

constexpr int kLanes = 16;

using Lanes = uint8_t __attribute__((vector_size(kLanes)));

constexpr Lanes kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

STOKER_INLINE Lanes load_lanes(const uint8_t* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

// Picks from the 32 bytes of both vectors.
template <int... kPlaces>
STOKER_INLINE Lanes shuffled(Lanes first, Lanes second) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, kPlaces...);
#else
  return __builtin_shuffle(first, second, Lanes{kPlaces...});
#endif
}

// Moves each byte to the next lane, and fills the first lane from `above`.
STOKER_INLINE Lanes moved_down(Lanes lanes, const uint8_t* above) {
  return shuffled<15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30>(
      load_lanes(above - (kLanes - 1)), lanes);
}

STOKER_INLINE void transpose_lanes(Lanes (&square)[kLanes]) {
  STOKER_UNROLL
  for (int done = 1; done < kLanes; done *= 2) {
    Lanes zipped[kLanes];
    STOKER_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const Lanes a = square[i], b = square[i + kLanes / 2];
      zipped[2 * i] = shuffled<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(a, b);
      zipped[2 * i + 1] =
          shuffled<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(a, b);
    }
    STOKER_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

STOKER_INLINE Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }
STOKER_INLINE Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
STOKER_INLINE Lanes excess(Lanes a, Lanes b) { return larger(a, b) - b; }

// Predicts a diagonal, in which each lane has the filter of its row.
class Predictor {
 public:
  STOKER_INLINE explicit Predictor(Lanes filters)
      : uses_left_(Lanes((filters == uint8_t{kSub}) | (filters >= uint8_t{kAverage}))),
        uses_above_(Lanes(filters >= uint8_t{kUp})),
        uses_corner_(Lanes(filters == uint8_t{kPaeth})),
        averages_(Lanes(filters == uint8_t{kAverage})) {}

  // None, Sub and Up are Paeth's rule with some neighbours set to zero. That rule picks the higher
  // of left and above if the corner is in the lowest third between them or below, the lower if the
  // corner is in the highest third or above, and otherwise the corner.
  STOKER_INLINE Lanes operator()(Lanes left, Lanes above, Lanes corner) const {
    left &= uses_left_, above &= uses_above_, corner &= uses_corner_;
    const Lanes low = smaller(left, above), high = larger(left, above);
    const Lanes from_low = excess(corner, low), to_high = excess(high, corner);
    Lanes picked = to_high <= excess(from_low, to_high) ? low : corner;
    picked = from_low <= excess(to_high, from_low) ? high : picked;
    return picked - (averages_ & (high - low - ((high - low) >> 1)));  // An average picked `high`.
  }

 private:
  Lanes uses_left_, uses_above_, uses_corner_, averages_;
};

// Up to 16 rows that follow a finished one, worked on in squares of 16 diagonals.
template <int kPixel>
class Band {
 public:
  STOKER_INLINE Band(FilteredRows rows, Lanes filters) : rows_(rows), predict_(filters) {}

  STOKER_INLINE void unfilter() {
    const ptrdiff_t lag = (rows_.count - 1) * kPixel;
    for (ptrdiff_t x = 0; x < rows_.bytes + lag; x += kLanes) {
      const bool is_inside = rows_.count == kLanes && x >= lag && x + kLanes <= rows_.bytes;
      is_inside ? square<true>(x) : square<false>(x);
    }
  }

 private:
  // `x` is where the square starts in the first row. Unless it is inside the band, some of its
  // bytes belong to other rows: those count as zero, and are written back as they were.
  template <bool kInside>
  STOKER_INLINE void square(ptrdiff_t x) {
    const int count = kInside ? kLanes : rows_.count;
    uint8_t* const first = rows_.data(0) + x;
    const ptrdiff_t step = rows_.stride() - kPixel;
    Lanes bytes[kLanes];
    STOKER_UNROLL
    for (int y = 0; y < kLanes; ++y) bytes[y] = y < count ? load_lanes(first + y * step) : Lanes{};
    transpose_lanes(bytes);

    Lanes done[kPixel + kLanes], above[kPixel + kLanes];
    STOKER_UNROLL
    for (int i = 0; i < kPixel; ++i) done[i] = left_[i], above[i] = corner_[i];
    STOKER_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      above[kPixel + i] = moved_down(done[i], first - rows_.stride() + i);
      const Lanes within = kInside ? ~Lanes{} : lanes_within(x + i);
      bytes[i] += predict_(done[i], above[kPixel + i], above[i]) & within;
      done[kPixel + i] = bytes[i] & within;
    }
    STOKER_UNROLL
    for (int i = 0; i < kPixel; ++i) left_[i] = done[kLanes + i], corner_[i] = above[kLanes + i];

    transpose_lanes(bytes);
    STOKER_UNROLL
    for (int y = 0; y < kLanes; ++y) {
      if (y < count) std::memcpy(first + y * step, &bytes[y], kLanes);
    }
  }

  // Returns a mask of the lanes in which the diagonal that starts at `x` is within its row.
  STOKER_INLINE Lanes lanes_within(ptrdiff_t x) const {
    const Lanes lags = kLaneNumbers * uint8_t{kPixel};
    const uint8_t most = std::min<ptrdiff_t>(x, 255);
    const uint8_t least = std::max<ptrdiff_t>(x - rows_.bytes + 1, 0);
    return Lanes((lags <= most) & (lags >= least));
  }

  const FilteredRows rows_;
  const Predictor predict_;
  Lanes left_[kPixel] = {}, corner_[kPixel] = {};  // Those of the next pixel's diagonals.
};

STOKER_INLINE int paeth(int left, int above, int corner) {
  const int to_left = std::abs(above - corner), to_above = std::abs(left - corner);
  const int to_corner = std::abs(left + above - 2 * corner);
  return to_left <= std::min(to_above, to_corner) ? left : to_above <= to_corner ? above : corner;
}

// Does one row without diagonals. `above` is null for the first row of a picture.
STOKER_INLINE void unfilter_row(int filter, uint8_t* __restrict row,
                                const uint8_t* __restrict above, ptrdiff_t bytes, int pixel) {
  if (filter == kNone || (filter == kUp && !above)) return;
  if (filter == kUp) {
    for (ptrdiff_t x = 0; x < bytes; ++x) row[x] += above[x];
    return;
  }
  for (ptrdiff_t x = 0; x < bytes; ++x) {
    const int left = x >= pixel ? row[x - pixel] : 0, up = above ? above[x] : 0;
    const int corner = above && x >= pixel ? above[x - pixel] : 0;
    row[x] += filter == kSub       ? left
              : filter == kAverage ? (left + up) / 2
                                   : paeth(left, up, corner);
  }
}

template <int kPixel>
STOKER_INLINE void unfilter_rows(FilteredRows rows) {
  unfilter_row(rows.filter(0), rows.data(0), nullptr, rows.bytes, kPixel);
  const bool is_narrow = rows.stride() - kPixel < kLanes;  // The rows of a square would overlap.
  for (int y = 1; y < rows.count;) {
    if (const int filter = rows.filter(y); is_narrow || filter == kNone || filter == kUp) {
      unfilter_row(filter, rows.data(y), rows.data(y - 1), rows.bytes, kPixel);
      ++y;
      continue;
    }
    const FilteredRows band{rows.data(y) - 1, rows.bytes, std::min(kLanes, rows.count - y)};
    uint8_t filters[kLanes] = {};
    for (int lane = 0; lane < band.count; ++lane) filters[lane] = band.filter(lane);
    Band<kPixel>(band, load_lanes(filters)).unfilter();
    y += band.count;
  }
}

}  // namespace

bool unfilter(const Kernels& kernels, FilteredRows rows, int pixel_bytes) {
  for (int y = 0; y < rows.count; ++y) {
    if (rows.filter(y) > kPaeth) return false;
  }
  if (pixel_bytes == 1) run_vectorised<unfilter_rows<1>>(kernels, rows);
  if (pixel_bytes == 2) run_vectorised<unfilter_rows<2>>(kernels, rows);
  if (pixel_bytes == 3) run_vectorised<unfilter_rows<3>>(kernels, rows);
  if (pixel_bytes == 4) run_vectorised<unfilter_rows<4>>(kernels, rows);
  return true;
}

}  // namespace stoker::png
