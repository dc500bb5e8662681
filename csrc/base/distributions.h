#pragma once

#include <span>
#include <vector>

#include "base/random.h"

// Like random.h, this arithmetic decides what a saved state goes on with.

namespace stoker {

// Rounded to float, as torchvision draws its factors and angles.
double uniform_float(Interval range, Random& random);

double log_uniform(Interval range, Random& random);

// The results of these two are floats, which hides the last bits in which maths libraries differ.
float normal(Random& random);
std::vector<float> dirichlet(double alpha, int count, Random& random);

// An index with a chance in proportion to its weight.
int weighted_choice(std::span<const double> weights, Random& random);

// Puts 0, 1, 2 ... into `order`, shuffled.
void shuffle(std::span<int> order, Random& random);

template <class T>
const T& choice(const std::vector<T>& options, Random& random) {
  return options[random.below(static_cast<int>(options.size()))];
}

}  // namespace stoker
