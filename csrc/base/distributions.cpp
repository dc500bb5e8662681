#include "base/distributions.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker {
namespace {

double positive_uniform(Random& random) { return 1 - random.uniform(); }

// The logarithm of a gamma variate, since with a small alpha the variate itself can underflow.
// The method is Marsaglia and Tsang's (2000).
double log_gamma_variate(double alpha, Random& random) {
  const double boost = alpha < 1 ? std::log(positive_uniform(random)) / alpha : 0;
  const double d = (alpha < 1 ? alpha + 1 : alpha) - 1. / 3, c = 1 / std::sqrt(9 * d);
  while (true) {
    const double x = normal(random), root = 1 + c * x, v = root * root * root;
    if (v > 0 && std::log(positive_uniform(random)) < x * x / 2 + d - d * v + d * std::log(v))
      return std::log(d * v) + boost;
  }
}

}  // namespace

double uniform_float(Interval range, Random& random) {
  const double value = static_cast<float>(random.uniform(range.low, range.high));
  return range.low == range.high ? value : std::min(std::max(value, range.low), range.high);
}

// low * (high / low)^u for a uniform u, as a product of repeated square roots. Those are correctly
// rounded everywhere, while exp and log differ between libraries and even between CPUs.
double log_uniform(Interval range, Random& random) {
  double value = range.low, root = range.high / range.low;
  uint64_t bits = random.bits();
  for (int i = 0; i < 24; ++i, bits >>= 1) {
    root = std::sqrt(root);
    value *= bits & 1 ? root : 1;
  }
  return value;
}

// Marsaglia's polar method.
float normal(Random& random) {
  while (true) {
    const double x = random.uniform(-1, 1), y = random.uniform(-1, 1), square = x * x + y * y;
    if (square > 0 && square < 1)
      return static_cast<float>(x * std::sqrt(-2 * std::log(square) / square));
  }
}

std::vector<float> dirichlet(double alpha, int count, Random& random) {
  std::vector<double> parts(count);
  for (double& part : parts) part = log_gamma_variate(alpha, random);
  const double largest = *std::max_element(parts.begin(), parts.end());
  double total = 0;
  for (double& part : parts) total += part = std::exp(part - largest);
  std::vector<float> shares;
  for (double part : parts) shares.push_back(static_cast<float>(part / total));
  return shares;
}

int weighted_choice(std::span<const double> weights, Random& random) {
  double left = random.uniform() * std::accumulate(weights.begin(), weights.end(), 0.0);
  int chosen = 0;
  for (size_t i = 0; i < weights.size() && left >= 0; left -= weights[i++]) {
    if (weights[i] > 0) chosen = static_cast<int>(i);
  }
  return chosen;
}

void shuffle(std::span<int> order, Random& random) {
  std::iota(order.begin(), order.end(), 0);
  for (int count = static_cast<int>(order.size()); count > 1; --count)
    std::swap(order[count - 1], order[random.below(count)]);
}

}  // namespace stoker
