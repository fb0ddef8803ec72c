#include "core/elements.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "deltarule/deltarule.h"

namespace deltarule::detail {
namespace {

// A 16-bit IEEE format: a sign, then an exponent, then `FractionBits` of fraction.
template <int FractionBits>
struct Narrow {
  static constexpr int kSign = 0x8000;
  static constexpr int kOne = 1 << FractionBits;  // the significand's implicit bit
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kBias = kInfinity / kOne / 2;

  // The spacing of the numbers with this biased exponent.
  static double quantum(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(exponent - kBias - FractionBits + 1023)
                                 << 52);
  }

  static double decode(uint16_t bits) {
    const int magnitude = bits & ~kSign;
    const int exponent = std::max(magnitude / kOne, 1);
    double value = (magnitude - (exponent - 1) * kOne) * quantum(exponent);
    if (magnitude >= kInfinity) {
      value = magnitude == kInfinity ? INFINITY : NAN;
    }
    return (bits & kSign) != 0 ? -value : value;
  }

  static uint16_t encode(double value) {
    const double size = std::abs(value);
    const auto double_exponent = static_cast<int>(std::bit_cast<uint64_t>(size) >> 52);
    const int exponent = std::max(double_exponent - 1023 + kBias, 1);
    int magnitude = std::isnan(value) ? kInfinity + kOne / 2 : kInfinity;
    if (exponent < kInfinity / kOne) {
      magnitude = (exponent - 1) * kOne + static_cast<int>(std::rint(size / quantum(exponent)));
    }
    return static_cast<uint16_t>(magnitude | (std::signbit(value) ? kSign : 0));
  }
};

using Bfloat16 = Narrow<7>;
using Float16 = Narrow<10>;

}  // namespace

double load_double(const void* data, int32_t dtype, int64_t index) {
  switch (dtype) {
    case DELTARULE_F32:
      return static_cast<const float*>(data)[index];
    case DELTARULE_BF16:
      return Bfloat16::decode(static_cast<const uint16_t*>(data)[index]);
    case DELTARULE_F16:
      return Float16::decode(static_cast<const uint16_t*>(data)[index]);
    default:
      return static_cast<const double*>(data)[index];
  }
}

void store_double(void* data, int32_t dtype, int64_t index, double value) {
  switch (dtype) {
    case DELTARULE_F32:
      static_cast<float*>(data)[index] = static_cast<float>(value);
      break;
    case DELTARULE_BF16:
      static_cast<uint16_t*>(data)[index] = Bfloat16::encode(value);
      break;
    case DELTARULE_F16:
      static_cast<uint16_t*>(data)[index] = Float16::encode(value);
      break;
    default:
      static_cast<double*>(data)[index] = value;
  }
}

}  // namespace deltarule::detail
