// Rows of any float type. Loading and widening are apart, so that many loads can be in flight.
#pragma once

#include <cstdint>

#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

struct Four {
  float at[4];
};

__device__ __forceinline__ Four load_four(const float* source) {
  const float4 values = *reinterpret_cast<const float4*>(source);
  return {{values.x, values.y, values.z, values.w}};
}

__device__ __forceinline__ void store_four(float* destination, const Four& values) {
  *reinterpret_cast<float4*>(destination) =
      make_float4(values.at[0], values.at[1], values.at[2], values.at[3]);
}

// Calls make(index) for each of the four.
template <typename Make>
__device__ __forceinline__ Four four_of(Make make) {
  return {{make(0), make(1), make(2), make(3)}};
}

// `dtype` is 0 for an absent tensor, which reads as zeros.
struct Row {
  const char* data;
  int dtype;

  [[nodiscard]] __device__ __forceinline__ Row from(int64_t index) const {
    return {data + (index << (dtype == DELTARULE_F32 ? 2 : 1)), dtype};
  }
};

__device__ __forceinline__ Row row_at(const void* data, int dtype, int64_t index) {
  return Row{static_cast<const char*>(data), dtype}.from(index);
}

// Calls visit(dtype) in a branch for each float type, where it is a constant.
template <typename Visit>
__device__ __forceinline__ void with_constant_dtype(int dtype, Visit visit) {
  if (dtype == DELTARULE_BF16) {
    visit(DELTARULE_BF16);
  } else if (dtype == DELTARULE_F32) {
    visit(DELTARULE_F32);
  } else {
    visit(DELTARULE_F16);
  }
}

// A row's first element. An fp32 one comes in two halves: two loads into one register, even if only
// one of them runs, would wait for each other.
class RawScalar {
 public:
  RawScalar() = default;
  explicit __device__ __forceinline__ RawScalar(const Row& row, bool wanted = true)
      : dtype_(row.dtype) {
    const auto* halves = reinterpret_cast<const uint16_t*>(row.data);
    if (wanted && dtype_ != 0) {
      first_ = halves[0];
    }
    if (wanted && dtype_ == DELTARULE_F32) {
      second_ = halves[1];
    }
  }

  [[nodiscard]] __device__ __forceinline__ float value() const {
    const float wide =
        __uint_as_float(__byte_perm(first_, second_, dtype_ == DELTARULE_F32 ? 0x5410 : 0x1054));
    return dtype_ == DELTARULE_F16 ? unpack<Half>(first_).x : wide;
  }

 private:
  uint32_t first_ = 0;
  uint32_t second_ = 0;
  int dtype_ = 0;
};

// A row's first four elements, with zeros from the `count`th on.
template <bool kVectorised>
class RawFour;

// The row is aligned to four elements, and `count` is a multiple of four.
template <>
class RawFour<true> {
 public:
  RawFour() = default;
  __device__ __forceinline__ RawFour(const Row& row, int count, int64_t /*stride*/ = 1)
      : dtype_(row.dtype) {
    const auto* halves = reinterpret_cast<const uint2*>(row.data);
    if (count > 0 && dtype_ != 0) {
      first_ = halves[0];
    }
    if (count > 0 && dtype_ == DELTARULE_F32) {
      second_ = halves[1];
    }
  }

  [[nodiscard]] __device__ __forceinline__ Four values() const { return values(dtype_); }
  // For a caller who knows the type at compile time.
  [[nodiscard]] __device__ __forceinline__ Four values(int dtype) const {
    // Selections, where branches would cost more than they skip.
    const uint32_t words[4] = {first_.x, first_.y, second_.x, second_.y};
    return four_of([&](int index) {
      const float2 brain = unpack<Bf16>(words[index / 2]);
      const float2 half = unpack<Half>(words[index / 2]);
      const float narrow = index % 2 == 0 ? brain.x : brain.y;
      const float other = dtype == DELTARULE_F32 ? __uint_as_float(words[index]) : narrow;
      return dtype == DELTARULE_F16 ? (index % 2 == 0 ? half.x : half.y) : other;
    });
  }

 private:
  uint2 first_ = {0, 0};
  uint2 second_ = {0, 0};
  int dtype_ = 0;
};

template <>
class RawFour<false> {
 public:
  RawFour() = default;
  __device__ __forceinline__ RawFour(const Row& row, int count, int64_t stride = 1)
      : values_(four_of([&](int index) {
          return RawScalar(row.from(index * stride), index < count).value();
        })) {}

  [[nodiscard]] __device__ __forceinline__ Four values() const { return values_; }

 private:
  Four values_ = {};
};

// Stores the first `count` of four values, under the conditions of RawFour.
template <bool kVectorised>
__device__ __forceinline__ void store_elements(void* data, int dtype, int64_t index,
                                               const Four& values, int count) {
  const float(&at)[4] = values.at;
  if constexpr (!kVectorised) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step < count) {
        store_element(data, dtype, index + step, at[step]);
      }
    }
  } else if (count > 0 && dtype == DELTARULE_F32) {
    store_four(static_cast<float*>(data) + index, values);
  } else if (count > 0) {
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(data) + index) =
        dtype == DELTARULE_F16 ? make_uint2(pack<Half>(at[0], at[1]), pack<Half>(at[2], at[3]))
                               : make_uint2(pack<Bf16>(at[0], at[1]), pack<Bf16>(at[2], at[3]));
  }
}

}  // namespace deltarule::detail::gpu
