// How fp32 values become 16-bit tensor-core operands. fp16 ones are first scaled into range by a
// power of two. For fp32 inputs there are two fp16 planes, a value and what its rounding lost:
// three products of those keep 22 bits, in half the time of three TF32 products.
#pragma once

#include "cuda/prefill/two_pass/rows.cuh"
#include "cuda/tile/range_scale.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

template <typename Element>
using OperandOf = std::conditional_t<kIsFloat<Element>, Half, Element>;

template <typename Element>
inline constexpr int kPlanes = kIsFloat<Element> ? 2 : 1;

template <typename Element>
inline constexpr bool kNeedsScaling = std::is_same_v<OperandOf<Element>, Half>;

template <typename Element>
using LeftPlanes = LeftFragment<OperandOf<Element>, kPlanes<Element>>;

// Scales two values down, and rounds them into every plane.
template <typename Operand, int kCount>
__device__ __forceinline__ void set_pair(LeftFragment<Operand, kCount>& fragment, int quarter,
                                         float first, float second, RangeScale scale) {
  fragment[quarter] = pack<Operand>(first * scale.down, second * scale.down);
  if constexpr (kCount == 2) {
    const float2 kept = unpack<Operand>(fragment[quarter]);
    fragment.quarters[1][quarter] =
        pack<Operand>(fmaf(first, scale.down, -kept.x), fmaf(second, scale.down, -kept.y));
  }
}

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
    const RangeScale scale = RangeScale::fitting(max_lanes<1, kRowLanes / 2>(largest));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      LeftPlanes<float> halves;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        set_pair(halves, 2 * half, keys[unit][half].x, keys[unit][half].y, scale);
        set_pair(halves, 2 * half + 1, keys[unit][half].z, keys[unit][half].w, scale);
      }
#pragma unroll
      for (int plane = 0; plane < 2 && exists(unit); ++plane) {
        const uint32_t(&words)[4] = halves.quarters[plane];
        band.at<uint4>(row, byte_of(unit) + 16 * plane) = {words[0], words[1], words[2], words[3]};
      }
    }
    if (lane_index() % kRowLanes == 0) {
      restore(row, scale.up);
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
