// Folds per-channel decay into q and k. Decay is measured from each block's middle, rounded to a
// power of two: rows are multiplied by it and columns divided, and both stay within bf16's range.
#pragma once

#include "cuda/sm90/channel_gates.cuh"

namespace deltarule::detail::sm90 {

// Publishes the depths, and gives the log decay from the block's rounded middle to its start.
__device__ __forceinline__ void publish_depths(Channels& origin, const BlockGates& sums,
                                               ChannelDecay& decay, const Lane& lane) {
  const int first = kLaneChannels * lane.index;
  const Channels& to_middle = sums.halves[0].tokens[kHalfBlock - 1];
  const Channels& to_end = sums.halves[1].tokens[kHalfBlock - 1];
  *reinterpret_cast<float4*>(decay.block_sums[lane.warp] + first) =
      make_float4(to_end[0], to_end[1], to_end[2], to_end[3]);
  sync_group();
  Channels start = {};
#pragma unroll
  for (int block = 0; block < kBlocks - 1; ++block) {
    if (block < lane.warp) {
      const float4 earlier = *reinterpret_cast<const float4*>(decay.block_sums[block] + first);
      start[0] += earlier.x;
      start[1] += earlier.y;
      start[2] += earlier.z;
      start[3] += earlier.w;
    }
  }
  sync_group();  // the depths take the sums' place

  uint32_t depths[2][kLaneChannels];
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    const float end = start[channel] + to_end[channel];
    const float middle_depth = kRounder - (start[channel] + to_middle[channel]);
    const float end_depth = kRounder - end;
    origin[channel] = start[channel] + (middle_depth - kRounder);
    depths[0][channel] = __float_as_uint(middle_depth);
    depths[1][channel] = __float_as_uint(end_depth);
    if (lane.warp == kBlocks - 1) {
      decay.rest[first + channel] = ptx::exp2(end + (end_depth - kRounder));
    }
  }
#pragma unroll
  for (int point = 0; point < 2; ++point) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint2& entry =
          decay.depth[2 * lane.warp + point][lane.index >> 2][(lane.index & 1) * 2 + pair];
      reinterpret_cast<uint32_t*>(&entry)[lane.index >> 1 & 1] =
          __byte_perm(depths[point][2 * pair], depths[point][2 * pair + 1], 0x5410);
    }
  }
}

// 2^-fall for two channels, as bf16; zero where that underflows.
__device__ __forceinline__ uint32_t power_of_fall(uint32_t falls) {
  return 0x3f803f80U - (__vminu2(falls, 0x007f007fU) << 7U);
}

__device__ __forceinline__ uint2 pack_four(const Channels& values) {
  return make_uint2(pack<Bf16>(values[0], values[1]), pack<Bf16>(values[2], values[3]));
}

__device__ __forceinline__ uint2 multiply_four(uint2 left, uint2 right) {
  return make_uint2(multiply_bf16(left.x, right.x), multiply_bf16(left.y, right.y));
}

// The activation of GDN-2's erase gates, in place.
__device__ __forceinline__ void activate_erasers(const Problem& problem, Panel* erasers,
                                                 const Lane& lane) {
#pragma unroll 2
  for (int token = 0; token < kBlock; ++token) {
    auto& entry = erasers[lane.index >> 4].at<uint2>(lane.warp * kBlock + token,
                                                     (lane.index & 15) * kLaneChannels);
    Channels values;
    unpack_four(values, entry);
#pragma unroll
    for (float& value : values) {
      value = gpu::erase_gate(problem, value);
    }
    entry = pack_four(values);
  }
}

// Rewrites the keys as columns, and the queries and the erasing keys as rows.
template <typename Shape>
__device__ __forceinline__ void fold_decay(BlockGates& sums, const Channels& origin,
                                           const Stage<Shape>& stage, const Lane& lane) {
  const int column = (lane.index & 15) * kLaneChannels;
  int offset = (lane.index >> 4) * kPanelBytes + lane.warp * kBlockRowBytes;
#pragma unroll 1
  for (int half = 0; half < 2; ++half, offset += kHalfBlock * kRowBytes) {
#pragma unroll
    for (int token = 0; token < kHalfBlock; ++token) {
      const auto entry = [&](Panel* tile) -> uint2& {
        return *reinterpret_cast<uint2*>(reinterpret_cast<std::byte*>(tile) + offset +
                                         Panel::offset(token, column));
      };
      const uint2 keys = entry(stage.tiles.keys);
      const uint2 queries = entry(stage.tiles.queries);
      Channels decay;
      Channels growth;
#pragma unroll
      for (int channel = 0; channel < kLaneChannels; ++channel) {
        const float exponent = origin[channel] + sums.halves[0].tokens[token][channel];
        decay[channel] = ptx::exp2(exponent);
        growth[channel] = ptx::exp2(-exponent);
      }
      entry(stage.tiles.queries) = multiply_four(queries, pack_four(decay));
      Channels wide;
      unpack_four(wide, keys);
      if constexpr (Shape::kChannelGates) {
        Channels erase;
        unpack_four(erase, entry(stage.tiles.erasers));
#pragma unroll
        for (int channel = 0; channel < kLaneChannels; ++channel) {
          decay[channel] *= erase[channel];
        }
      }
#pragma unroll
      for (int channel = 0; channel < kLaneChannels; ++channel) {
        decay[channel] *= wide[channel];
        growth[channel] *= wide[channel];
      }
      entry(stage.tiles.erasers) = pack_four(decay);
      entry(stage.tiles.keys) = pack_four(growth);
    }
    sums.halves[0] = sums.halves[1];
  }
}

}  // namespace deltarule::detail::sm90
