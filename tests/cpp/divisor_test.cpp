#include "core/divisor.hpp"

#include <gtest/gtest.h>

namespace deltarule::test {
namespace {

TEST(Divisor, IsExactAroundEveryMultipleThatCouldRoundWrongly) {
  constexpr uint32_t kLargest = INT32_MAX;
  for (const int32_t value : {1, 2, 3, 7, 30, 67, 128, 65535, 65537, (1 << 30) + 1, INT32_MAX}) {
    const detail::Divisor divisor(value);
    const uint32_t unit = value;
    const uint32_t last = kLargest / unit * unit;
    for (const uint32_t dividend : {0U, unit - 1, unit, last - 1, last, kLargest}) {
      EXPECT_EQ(divisor.quotient(dividend), dividend / unit) << dividend << " / " << unit;
      EXPECT_EQ(divisor.remainder(dividend), dividend % unit) << dividend << " % " << unit;
    }
  }
}

}  // namespace
}  // namespace deltarule::test
