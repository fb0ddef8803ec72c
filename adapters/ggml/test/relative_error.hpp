#pragma once

#include <cmath>
#include <span>

inline double relative_error(std::span<const float> values, std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(values[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error / size);
}
