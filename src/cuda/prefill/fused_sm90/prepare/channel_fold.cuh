// Folds per-channel decay into q and k. Decay is measured from each block's middle, rounded to a
// power of two: rows are multiplied by it and columns divided, and both stay within bf16's range.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_gates.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

struct Depths {
  Channels origin;  // the log decay from the block's rounded middle to this half's start
  Channels end;     // and from the chunk's start to this half's end
  bool mild;        // so little decays that every block can measure from the chunk's start
};

// Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

// The first half's end is the block's middle, so each half publishes the depth at its own end.
__device__ __forceinline__ Depths publish_depths(const Gates& sums, ChannelDecay& decay,
                                                 const Lane& lane) {
  const bool second = half_of(lane) == 1;
  const Channels& own = sums.tokens[kHalfBlock - 1];
  Channels to_middle;
  Channels to_own_end;
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    to_middle[channel] = __shfl_sync(kFullWarp, own[channel], lane.index & 15);
    to_own_end[channel] = second ? to_middle[channel] + own[channel] : own[channel];
  }
  const auto sums_of = [&](int block) -> float4& {
    return *reinterpret_cast<float4*>(decay.block_sums[block] + first_column(lane));
  };
  if (second) {
    sums_of(lane.warp) = make_float4(to_own_end[0], to_own_end[1], to_own_end[2], to_own_end[3]);
  }
  constexpr float kMildBlockDecay = -25.0F;
  const float lowest =
      fminf(fminf(to_own_end[0], to_own_end[1]), fminf(to_own_end[2], to_own_end[3]));
  Depths depths;
  depths.mild = !any_in_group(lowest < kMildBlockDecay);
  Channels start = {};
#pragma unroll
  for (int block = 0; block < kBlocks - 1; ++block) {
    const float4 earlier = block < lane.warp ? sums_of(block) : float4{};
    start[0] += earlier.x;
    start[1] += earlier.y;
    start[2] += earlier.z;
    start[3] += earlier.w;
  }
  sync_group();  // the depths take the sums' place

  uint32_t rounded[kLaneChannels];
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    const float middle = start[channel] + to_middle[channel];
    depths.origin[channel] =
        (second ? middle : start[channel]) + (depths.mild ? 0.0F : (kRounder - middle) - kRounder);
    depths.end[channel] = start[channel] + to_own_end[channel];
    rounded[channel] = depths.mild && !second ? 0 : __float_as_uint(kRounder - depths.end[channel]);
  }
  reinterpret_cast<uint2*>(decay.depth[2 * lane.warp])[lane.index] = make_uint2(
      __byte_perm(rounded[0], rounded[1], 0x5410), __byte_perm(rounded[2], rounded[3], 0x5410));
  return depths;
}

// By the lanes that hold the chunk's end.
__device__ __forceinline__ void publish_chunk_decay(PanelDecay& decay, const Channels& end,
                                                    const Lane& lane) {
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; channel += 2) {
    const float depths[] = {(kRounder - end[channel]) - kRounder,
                            (kRounder - end[channel + 1]) - kRounder};
    const int column = first_column(lane) + channel;
    decay.whole.put_pair(column, ptx::exp2(-depths[0]), ptx::exp2(-depths[1]));
    decay.rest.put_pair(column, ptx::exp2(end[channel] + depths[0]),
                        ptx::exp2(end[channel + 1] + depths[1]));
  }
}

// 2^-fall for two channels, as bf16; zero where that underflows.
__device__ __forceinline__ uint32_t power_of_fall(uint32_t falls) {
  return 0x3f803f80U - (__vminu2(falls, 0x007f007fU) << 7U);
}

__device__ __forceinline__ uint2 pack_four(const Channels& values) {
  return make_uint2(pack<Bf16>(values[0], values[1]), pack<Bf16>(values[2], values[3]));
}

// This lane's four channels of one of its tokens.
__device__ __forceinline__ uint2& own_entry(ChunkPanel (&tile)[2], int token, const Lane& lane) {
  const int half = 2 * lane.warp + half_of(lane);
  return *reinterpret_cast<uint2*>(tile[ptx::cluster_rank()].bytes +
                                   half * kHalfBlock * kPanelRowBytes +
                                   swizzled(token, 2 * first_column(lane)));
}

// The activation of GDN-2's erase gates, in place.
__device__ __forceinline__ void activate_erasers(const Problem& problem, ChannelTiles& tiles,
                                                 const Lane& lane) {
#pragma unroll 2
  for (int token = 0; token < kHalfBlock; ++token) {
    uint2& entry = own_entry(tiles.erasers, token, lane);
    Channels values;
    unpack_four(values, entry);
#pragma unroll
    for (float& value : values) {
      value = erase_gate(problem, value);
    }
    entry = pack_four(values);
  }
}

// One lane's entries of one token. Turns the exponents into the rows' decays.
template <typename Shape>
__device__ __forceinline__ void fold_key(Channels& exponents, uint2 keys, int token,
                                         ChannelTiles& tiles, const Lane& lane) {
  Channels key;
  Channels erase = {1.0F, 1.0F, 1.0F, 1.0F};
  unpack_four<typename Shape::Key>(key, keys);
  if constexpr (Shape::kChannelGates) {
    unpack_four(erase, own_entry(tiles.erasers, token, lane));
  }
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    const float decay = ptx::exp2(exponents[channel]);
    erase[channel] *= key[channel] * decay;
    key[channel] *= ptx::exp2(-exponents[channel]);
    exponents[channel] = decay;
  }
  own_entry(tiles.erasers, token, lane) = pack_four(erase);
  own_entry(tiles.keys, token, lane) = pack_four(key);
}

template <typename Key>
__device__ __forceinline__ uint2 fold_query(const Channels& decays, uint2 queries) {
  Channels query;
  unpack_four<Key>(query, queries);
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    query[channel] *= decays[channel];
  }
  return pack_four(query);
}

// Rewrites the keys as columns, and the queries and the erasing keys as rows. A loop over two
// batches of tokens halves the code, which the instruction cache is short of room for.
template <typename Shape>
__device__ __forceinline__ void fold_decay(const Gates& sums, const Channels& origin, bool silent,
                                           ChannelTiles& tiles, const Lane& lane) {
  constexpr int kBatch = kHalfBlock / 2;
  Channels exponents[kBatch];
  const auto take = [&](int first) {
#pragma unroll
    for (int e = 0; e < kBatch * kLaneChannels; ++e) {
      exponents[e / 4][e % 4] = origin[e % 4] + sums.tokens[first + e / 4][e % 4];
    }
  };
  take(0);
#pragma unroll 1
  for (int first = 0; first < kHalfBlock; first += kBatch) {
    uint2 keys[kBatch];
    uint2 queries[kBatch];
#pragma unroll
    for (int token = 0; token < kBatch; ++token) {
      keys[token] = own_entry(tiles.keys, first + token, lane);
      queries[token] = own_entry(tiles.queries, first + token, lane);
    }
#pragma unroll
    for (int token = 0; token < kBatch; ++token) {
      fold_key<Shape>(exponents[token], keys[token], first + token, tiles, lane);
    }
    if (!silent) {
#pragma unroll
      for (int token = 0; token < kBatch; ++token) {
        own_entry(tiles.queries, first + token, lane) =
            fold_query<typename Shape::Key>(exponents[token], queries[token]);
      }
    }
    take(kBatch);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
