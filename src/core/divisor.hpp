// Division by a number that the host knows, in three instructions where the GPU's own takes twenty.
#pragma once

#include <bit>
#include <cstdint>

#include "core/views.hpp"

namespace deltarule::detail {

// For dividends below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int32_t value)
      : value_(value),
        shift_(std::bit_width(value_ - 1)),
        multiplier_((((uint64_t{1} << shift_) - value_) << 32U) / value_ + 1) {}

  [[nodiscard]] DELTARULE_SHARED uint32_t value() const { return value_; }
  [[nodiscard]] DELTARULE_SHARED uint32_t quotient(uint32_t dividend) const {
    return (static_cast<uint32_t>(uint64_t{dividend} * multiplier_ >> 32U) + dividend) >> shift_;
  }
  [[nodiscard]] DELTARULE_SHARED uint32_t remainder(uint32_t dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 0;
};

// TokenView::head_of.
class HeadMap {
 public:
  HeadMap() = default;
  explicit HeadMap(const TokenView& view) : siblings_(view.head_divisor), heads_(view.heads) {}

  [[nodiscard]] DELTARULE_SHARED int32_t operator()(int32_t value_head) const {
    return static_cast<int32_t>(heads_.remainder(siblings_.quotient(value_head)));
  }

 private:
  Divisor siblings_;
  Divisor heads_;
};

}  // namespace deltarule::detail
