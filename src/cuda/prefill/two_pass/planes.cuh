// How fp32 values become 16-bit tensor-core operands. fp16 ones are first scaled into range by a
// power of two. For fp32 inputs there are two fp16 planes, a value and what its rounding lost:
// three products of those keep 22 bits, in half the time of three TF32 products.
#pragma once

#include "cuda/prefill/two_pass/rows.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

template <typename Element>
using OperandOf = std::conditional_t<kIsFloat<Element>, Half, Element>;

template <typename Element>
inline constexpr int kPlanes = kIsFloat<Element> ? 2 : 1;

template <typename Element>
inline constexpr bool kNeedsScaling = std::is_same_v<OperandOf<Element>, Half>;

struct RangeScale {
  float down = 1;
  float up = 1;

  // Takes `largest` to [2^14, 2^15).
  static __device__ __forceinline__ RangeScale fitting(float largest) {
    constexpr uint32_t kExponent = 0x7f800000U;
    constexpr uint32_t kInverseExponents = 0x7f000000U;  // those of x and 1 / x add up to this
    const uint32_t power = __float_as_uint(fmaxf(largest, 0x1p-100F) * 0x1p-14F) & kExponent;
    return {__uint_as_float(kInverseExponents - power), __uint_as_float(power)};
  }
};

// Four registers of two values each, in every plane.
template <typename Element>
struct Halves {
  uint32_t planes[kPlanes<Element>][4];

  __device__ __forceinline__ void set(int word, float first, float second, RangeScale scale) {
    planes[0][word] = gpu::pack<OperandOf<Element>>(first * scale.down, second * scale.down);
    if constexpr (kIsFloat<Element>) {
      const float2 kept = unpack<Half>(planes[0][word]);
      planes[1][word] =
          gpu::pack<Half>(fmaf(first, scale.down, -kept.x), fmaf(second, scale.down, -kept.y));
    }
  }
};

// Turns a band of fp32 rows, in place, into 16 bytes of each plane for every eight keys. Calls
// restore(row, factor) once a row with the factor that undoes its scaling.
template <int kMostKeys, typename Restore>
__device__ __forceinline__ void split_band(const Tile& band, Restore restore) {
  constexpr int kRowLanes = kMostKeys <= kGroupKeys ? 4 : 16;
  constexpr int kUnits = kMostKeys / 8 / kRowLanes;
  constexpr int kUnitBytes = 8 * sizeof(float);
  const auto byte_of = [](int unit) {
    return (unit * kRowLanes + lane_index() % kRowLanes) * kUnitBytes;
  };
  const auto exists = [&](int unit) { return unit * kRowLanes * kUnitBytes < band.width; };
#pragma unroll 1
  for (int row = lane_index() / kRowLanes; row < kBandRows; row += 32 / kRowLanes) {
    float4 keys[kUnits][2];
    float largest = 0;
#pragma unroll
    for (int index = 0; index < 2 * kUnits; ++index) {
      const float4 x =
          exists(index / 2) ? band.at<float4>(row, byte_of(index / 2) + index % 2 * 16) : float4{};
      keys[index / 2][index % 2] = x;
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kFullWarp, largest, distance));
    }
    const RangeScale scale = RangeScale::fitting(largest);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      Halves<float> halves;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        halves.set(2 * half, keys[unit][half].x, keys[unit][half].y, scale);
        halves.set(2 * half + 1, keys[unit][half].z, keys[unit][half].w, scale);
      }
#pragma unroll
      for (int plane = 0; plane < 2 && exists(unit); ++plane) {
        const uint32_t(&words)[4] = halves.planes[plane];
        band.at<uint4>(row, byte_of(unit) + 16 * plane) = {words[0], words[1], words[2], words[3]};
      }
    }
    if (lane_index() % kRowLanes == 0) {
      restore(row, scale.up);
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
