#include "pixels/output.h"

#include <cstring>
#include <stdexcept>

namespace stoker {
namespace {

constexpr size_t kTableItems = kRgb * 256;

// These divide by 255 (v1), multiply by its reciprocal (v2), and do not scale.
constexpr Formula::Scale kScales[] = {{0x1.01p-8f, 0x1.010102p-24f}, {1.f / 255, 0}, {1, 0}};

template <Formula::Encoding kEncoding>
std::optional<Formula> fit(Bytes table, PerChannel mean, PerChannel deviation) {
  std::array<decltype(Formula::item<kEncoding>(0, {}, 0, 1)), kTableItems> items;
  if (table.size() != sizeof items) return std::nullopt;
  for (const Formula::Scale scale : kScales) {
    for (size_t i = 0; i < kTableItems; ++i) {
      items[i] = Formula::item<kEncoding>(i % 256, scale, mean[i / 256], deviation[i / 256]);
    }
    if (std::memcmp(items.data(), table.data(), sizeof items) == 0)
      return Formula{kEncoding, scale, mean, deviation};
  }
  return std::nullopt;
}

}  // namespace

void OutputFormat::set_table(Bytes items, PerChannel mean, PerChannel deviation) {
  if (items.size() != 2 * kTableItems && items.size() != 4 * kTableItems &&
      items.size() != 8 * kTableItems) {
    throw std::invalid_argument("a table has 3 x 256 items of 2, 4 or 8 bytes");
  }
  table.assign(items.begin(), items.end());
  formula = fit<Formula::kFloat32>(items, mean, deviation);
  if (!formula) formula = fit<Formula::kFloat16>(items, mean, deviation);
  if (!formula) formula = fit<Formula::kBfloat16>(items, mean, deviation);
}

}  // namespace stoker
