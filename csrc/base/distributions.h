#pragma once

#include <span>
#include <vector>

#include "base/random.h"

// As with random.h, a saved state resumes to the same draws only if this arithmetic never changes.

namespace stoker {

// The result is rounded to a float, as torchvision draws its factors and angles.
double uniform_float(Interval range, Random& random);

double log_uniform(Interval range, Random& random);

// The results of these two are floats, which hides the last bits in which maths libraries differ.
float normal(Random& random);
std::vector<float> dirichlet(double alpha, int count, Random& random);

// Returns an index, with a chance in proportion to its weight.
int weighted_choice(std::span<const double> weights, Random& random);

// Puts 0, 1, 2 ... into `order`, shuffled.
void shuffle(std::span<int> order, Random& random);

template <class T>
const T& choice(const std::vector<T>& options, Random& random) {
  return options[random.below(static_cast<int>(options.size()))];
}

}  // namespace stoker
