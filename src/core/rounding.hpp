// Stochastic rounding of 16-bit states, for every back end alike.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::detail {

// Every bit of the result depends on every bit given.
DELTARULE_SHARED uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16U) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13U) * 0xC2B2AE35U;
  return bits ^ bits >> 16U;
}

// One of the two numbers of type `dtype` around `value`, each as likely as it is near. `key` is the
// scrambled seed. The draw follows from it and the value, so not from the slot or the layout.
DELTARULE_SHARED float round_stochastically(float value, int32_t dtype, uint32_t key) {
  constexpr uint32_t kSign = 0x80000000U;
  constexpr uint32_t kInfinity = 0x7F800000U;
  constexpr float kLeastNormalHalf = 0x1p-14F;
  const bool half = dtype == DELTARULE_F16;
  const uint32_t dropped = half ? 0x1FFFU : 0xFFFFU;
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const auto size = __builtin_bit_cast(float, bits & ~kSign);
  // This lifts fp16's subnormals into the first binade that has their spacing.
  const float lift = half && size < kLeastNormalHalf ? kLeastNormalHalf : 0.0F;
  const uint32_t drawn =
      __builtin_bit_cast(uint32_t, size + lift) + (scramble(bits ^ key) & dropped);
  const float rounded = __builtin_bit_cast(float, drawn & ~dropped) - lift;
  return (bits & kInfinity) == kInfinity
             ? value
             : __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, rounded) | (bits & kSign));
}

}  // namespace deltarule::detail
