// Keeps a value on which a warp agrees in one register: each lane has one of its words.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

template <typename Value>
class Parked {
 public:
  __device__ __forceinline__ explicit Parked(const Value& value) {
    uint32_t words[kWords];
    memcpy(words, &value, sizeof(words));
    const int lane = ptx::lane_index();
#pragma unroll
    for (int index = 0; index < kWords; ++index) {
      own_ = lane == index ? words[index] : own_;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Value take() const {
    uint32_t words[kWords];
#pragma unroll
    for (int index = 0; index < kWords; ++index) {
      words[index] = __shfl_sync(kFullWarp, own_, index);
    }
    Value value;
    memcpy(&value, words, sizeof(words));
    return value;
  }

 private:
  static constexpr int kWords = sizeof(Value) / sizeof(uint32_t);
  static_assert(kWords <= 32 && sizeof(Value) % sizeof(uint32_t) == 0);

  uint32_t own_ = 0;
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
