// A chunk's products under a per-channel decay, and the decayed rows that will meet the state.
//
// The decay between two tokens is split at the boundary of the aligned blocks that separate them,
// so both factors are at most 1 whatever the gates: no floor, no difference of running sums.
// A lane holds a run of four tokens and multiplies those pairs itself. Three rounds on tensor cores
// then join neighbouring blocks of 4, 8 and 16 tokens, and leave the rows decayed to the chunk's
// ends.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/two_pass/prepare/scalar_gram.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kRun = 4;  // tokens of a lane, and its channels in each step
inline constexpr int kRounds = 3;

// Four channels of a lane's tokens, as [channel][token].
using RunValues = float[kRun][kRun];

// One channel of a lane's tokens, decayed within the block that has been joined so far.
struct DecayedRun {
  float erasing[kRun];  // from the block's start
  float query[kRun];    // from the block's start
  float writing[kRun];  // to the block's end
  float log2_decay;     // over the block
};

struct ChannelSums {
  float key_squares[kRun];
  float query_squares[kRun];
  float key_key[kRun][kRun];
  float query_key[kRun][kRun];
  // A round's product holds Q K^T below its diagonal, and the transpose of K K^T above it.
  float joined[kRounds][2][kRun][4];
};

template <typename Element>
inline constexpr int kSlabWidth = kSlabKeys * sizeof(Element);

// Four channels of a lane's tokens, from a slab of this type.
template <typename Element>
__device__ __forceinline__ void read_run(std::byte* data, int channel, RunValues& values) {
  const Tile slab = {data, kSlabWidth<Element>};
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const int row = kRun * quad_index() + token;
    float4 x;
    if constexpr (kIsFloat<Element>) {
      x = slab.at<float4>(row, 4 * channel);
    } else {
      const uint2 pairs = slab.at<uint2>(row, 2 * channel);
      const float2 low = unpack<Element>(pairs.x);
      const float2 high = unpack<Element>(pairs.y);
      x = {low.x, low.y, high.x, high.y};
    }
    values[0][token] = x.x;
    values[1][token] = x.y;
    values[2][token] = x.z;
    values[3][token] = x.w;
  }
}

// A gate is fp32 or of the inputs' type.
template <typename Element>
struct GateSlab {
  const TokenView& view;
  std::byte* data;

  [[nodiscard]] __device__ __forceinline__ bool is_float() const {
    return kIsFloat<Element> || view.dtype == DELTARULE_F32;
  }

  // A scalar gate fills every channel, and an absent one gives zeros.
  __device__ __forceinline__ void load(const Rows& rows, int first_key, int length) const {
    if (!view.per_channel) {
      const bool present = view.present() && lane_index() < length;
      const float gate = present ? load_element(rows.row(lane_index()), view.dtype, 0) : 0.0F;
#pragma unroll 1
      for (int byte = 0; byte < kSlabWidth<float>; byte += sizeof(float4)) {
        Tile{data, kSlabWidth<float>}.at<float4>(lane_index(), byte) = {gate, gate, gate, gate};
      }
    } else if (is_float()) {
      load_slab<kSlabWidth<float>>(data, rows, first_key * sizeof(float), length);
    } else {
      load_slab<kSlabWidth<Element>>(data, rows, first_key * sizeof(Element), length);
    }
  }

  __device__ __forceinline__ void read(int channel, RunValues& values) const {
    if (is_float() || !view.per_channel) {
      read_run<float>(data, channel, values);
    } else {
      with_stored_type<Element>(
          view, [&]<typename Stored>(Stored) { read_run<Stored>(data, channel, values); });
    }
  }
};

// Turns raw gates into log2 decays, 0 past the chunk's end. Returns the largest.
__device__ __forceinline__ float activate_decays(const Problem& problem, const ChunkHead& chunk,
                                                 int first_channel, RunValues& gates) {
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
    const int gate_head = problem.g.head_of(chunk.head);
    const float rate = gate_rate(problem, gate_head);
#pragma unroll
    for (int channel = 0; channel < kRun; ++channel) {
      const float bias = load_parameter(problem.dt_bias, gate_head,
                                        min(first_channel + channel, problem.key_dim - 1));
#pragma unroll
      for (float& gate : gates[channel]) {
        gate = log_decay(problem, gate, rate, bias);
      }
    }
  }
  float largest = 0;
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const bool present = kRun * quad_index() + token < chunk.rows.length;
#pragma unroll
    for (int channel = 0; channel < kRun; ++channel) {
      float& gate = gates[channel][token];
      gate = present ? kLog2E * capped(problem, gate) : 0.0F;
      largest = fmaxf(largest, gate);
    }
  }
  return largest;
}

// Takes a run that holds its rows as given, and decays it token by token.
__device__ __forceinline__ void decay_within_run(const float (&log2_decays)[kRun], DecayedRun& run,
                                                 ChannelSums& sums) {
  float from_start = 1;
  run.log2_decay = 0;
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const float decay = ptx::exp2(log2_decays[token]);
    sums.key_squares[token] += run.writing[token] * run.writing[token];
    sums.query_squares[token] += run.query[token] * run.query[token];
    sums.query_key[token][token] += run.query[token] * run.writing[token];
#pragma unroll
    for (int earlier = 0; earlier < token; ++earlier) {
      run.writing[earlier] *= decay;
      sums.key_key[token][earlier] += run.erasing[token] * run.writing[earlier];
      sums.query_key[token][earlier] += run.query[token] * run.writing[earlier];
    }
    from_start *= decay;
    run.erasing[token] *= from_start;
    run.query[token] *= from_start;
    run.log2_decay += log2_decays[token];
  }
}

// Multiplies two channels of each later block with the block before it.
template <bool kSplit>
__device__ __forceinline__ void multiply_blocks(const DecayedRun& first, const DecayedRun& second,
                                                bool later, float (&sums)[2][kRun][4]) {
  // A NaN that this loses is still in the runs' own sums.
  const auto pick = [later](float if_later, float if_earlier) {
    const float x = later ? if_later : if_earlier;
    return kSplit ? x : rounding_to_tf32(x);
  };
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const int token = 2 * pair;
    const LeftOperand<kSplit> rows({pick(first.query[token], first.writing[token]),
                                    pick(second.query[token], second.writing[token]),
                                    pick(first.query[token + 1], first.writing[token + 1]),
                                    pick(second.query[token + 1], second.writing[token + 1])});
#pragma unroll
    for (int column = 0; column < kRun; ++column) {
      multiply_add(sums[pair][column], rows,
                   {pick(first.erasing[column], first.writing[column]),
                    pick(second.erasing[column], second.writing[column])});
    }
  }
}

__device__ __forceinline__ void join_blocks(DecayedRun& run, bool later, int lane_distance) {
  const float other = __shfl_xor_sync(kFullWarp, run.log2_decay, lane_distance);
  const float decay = ptx::exp2(other);
  const float before = later ? decay : 1.0F;
  const float after = later ? 1.0F : decay;
  run.log2_decay += other;
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    run.erasing[token] *= before;
    run.query[token] *= before;
    run.writing[token] *= after;
  }
}

template <typename Element>
__device__ __forceinline__ void write_run(const Tile& slab, int channel,
                                          const DecayedRun (&runs)[kRun],
                                          float (DecayedRun::*operand)[kRun]) {
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const int row = kRun * quad_index() + token;
    const float4 x = {(runs[0].*operand)[token], (runs[1].*operand)[token],
                      (runs[2].*operand)[token], (runs[3].*operand)[token]};
    if constexpr (kIsFloat<Element>) {
      slab.at<float4>(row, 4 * channel) = x;
    } else {
      slab.at<uint2>(row, 2 * channel) = {pack<Element>(x.x, x.y), pack<Element>(x.z, x.w)};
    }
  }
}

template <typename Element>
__device__ __forceinline__ void store_slab(const Tile& slab, const TokenView& view, int64_t first,
                                           int length) {
  constexpr int kWidth = kSlabWidth<Element>;
  auto* data = reinterpret_cast<std::byte*>(static_cast<Element*>(view.data) + first);
  store_rows<kChunk, kWidth / kCopyBytes>(
      slab, {data, view.token_stride * int64_t{sizeof(Element)}, kWidth}, length);
}

__device__ __forceinline__ void gather_sums(const ChannelSums& sums, Gram& gram) {
  const int first_token = kRun * quad_index();
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const int row = first_token + token;
    const float key_square = quad_sum(sums.key_squares[token]);
    const float query_square = quad_sum(sums.query_squares[token]);
    if (quad_lane() == 0) {
      gram.key_squares[row] = key_square;
      gram.query_squares[row] = query_square;
    }
#pragma unroll
    for (int column = 0; column <= token; ++column) {
      const float key_key = quad_sum(sums.key_key[token][column]);
      const float query_key = quad_sum(sums.query_key[token][column]);
      if (quad_lane() == 0) {
        gram.key_key[row][first_token + column] = key_key;
        gram.query_key[row][first_token + column] = query_key;
      }
    }
  }
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const int other_run = 2 * quad_lane() + parity;
    const bool of_queries = other_run < quad_index();
    float* corner = of_queries ? &gram.query_key[first_token][kRun * other_run]
                               : &gram.key_key[kRun * other_run][first_token];
    const int token_step = of_queries ? Gram::kPitch : 1;
    const int column_step = of_queries ? 1 : Gram::kPitch;
    const int apart = other_run ^ quad_index();  // its highest bit is the round that joined them
#pragma unroll
    for (int index = 0; index < kRun * kRun; ++index) {
      const int token = index / kRun;
      const int column = index % kRun;
      const auto in_round = [&](int round) {
        return sums.joined[round][token / 2][column][2 * (token % 2) + parity];
      };
      const float within_half = apart >= 2 ? in_round(1) : in_round(0);
      const float sum = apart >= 4 ? in_round(2) : within_half;
      if (other_run != quad_index()) {
        corner[token * token_step + column * column_step] = sum;
      }
    }
  }
}

// One slab of each input. The decayed rows replace the keys, the queries and the decays.
template <typename Element>
struct Slabs {
  Tile keys;
  Tile queries;
  GateSlab<Element> decays;
  GateSlab<Element> betas;

  __device__ __forceinline__ Slabs(const Problem& problem, std::byte* scratch)
      : keys{scratch, kSlabWidth<Element>},
        queries(keys.from_row(kChunk)),
        decays{problem.g, keys.from_row(2 * kChunk).data},
        betas{problem.beta, decays.data + slab_bytes(kSlabWidth<float>)} {}

  static int bytes(const Problem& problem) {
    const int betas = problem.beta.dtype == DELTARULE_F32 ? kSlabWidth<float> : kSlabWidth<Element>;
    return 2 * slab_bytes(kSlabWidth<Element>) + slab_bytes(kSlabWidth<float>) +
           (problem.beta.per_channel ? slab_bytes(betas) : 0);
  }

  // Narrower rows than the decays' own overwrite only channels that have been read.
  [[nodiscard]] __device__ __forceinline__ Tile erasing_keys() const {
    return {decays.data, decays.is_float() || !decays.view.per_channel ? kSlabWidth<float>
                                                                       : kSlabWidth<Element>};
  }
};

// Takes sixteen channels of the slabs: four of each lane, from `channel` on.
template <typename Element>
__device__ __forceinline__ void take_channels(const Problem& problem, const Slabs<Element>& slabs,
                                              int channel, const RunValues& log2_decays,
                                              ChannelSums& sums, float* chunk_decays) {
  RunValues keys;
  RunValues queries;
  RunValues erasing_keys;
  read_run<Element>(slabs.keys.data, channel, keys);
  read_run<Element>(slabs.queries.data, channel, queries);
#pragma unroll
  for (int index = 0; index < kRun * kRun; ++index) {
    erasing_keys[index / kRun][index % kRun] = keys[index / kRun][index % kRun];
  }
  if (problem.beta.per_channel) {
    RunValues betas;
    slabs.betas.read(channel, betas);
    if (problem.beta_activation != DELTARULE_BETA_IDENTITY) {
#pragma unroll
      for (int index = 0; index < kRun * kRun; ++index) {
        float& beta = betas[index / kRun][index % kRun];
        beta = erase_gate(problem, beta);
      }
    }
#pragma unroll
    for (int index = 0; index < kRun * kRun; ++index) {
      erasing_keys[index / kRun][index % kRun] *= betas[index / kRun][index % kRun];
    }
  }

  DecayedRun runs[kRun];
#pragma unroll
  for (int index = 0; index < kRun; ++index) {
#pragma unroll
    for (int token = 0; token < kRun; ++token) {
      runs[index].erasing[token] = erasing_keys[index][token];
      runs[index].query[token] = queries[index][token];
      runs[index].writing[token] = keys[index][token];
    }
    decay_within_run(log2_decays[index], runs[index], sums);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int lane_distance = 4 << round;
    const bool later = (lane_index() & lane_distance) != 0;
    multiply_blocks<kIsFloat<Element>>(runs[0], runs[1], later, sums.joined[round]);
    multiply_blocks<kIsFloat<Element>>(runs[2], runs[3], later, sums.joined[round]);
#pragma unroll
    for (DecayedRun& run : runs) {
      join_blocks(run, later, lane_distance);
    }
  }

  __syncwarp();
  write_run<Element>(slabs.erasing_keys(), channel, runs, &DecayedRun::erasing);
  write_run<Element>(slabs.queries, channel, runs, &DecayedRun::query);
  write_run<Element>(slabs.keys, channel, runs, &DecayedRun::writing);
  if (quad_index() == 0) {
    *reinterpret_cast<float4*>(chunk_decays + channel) = {
        ptx::exp2(runs[0].log2_decay), ptx::exp2(runs[1].log2_decay), ptx::exp2(runs[2].log2_decay),
        ptx::exp2(runs[3].log2_decay)};
  }
}

// In shared memory, before the slabs: the sums leave no registers for it.
struct alignas(16) ChunkPlaces {
  Rows keys, queries, decays, betas;
  int64_t first_decayed;  // an element of each of the three decayed tensors
  float* chunk_decays;
  SplitSlab* split;  // takes fp32 rows instead, unless it is null
};

// Also writes the decayed rows and `chunk_decays`. Returns the largest log decay that this lane
// saw. A `second_slabs` that is not zero is the offset of room into which the next slabs load
// meanwhile.
template <typename Element>
__device__ __forceinline__ float form_channel_gram(const Problem& problem,
                                                   const Workspace& workspace,
                                                   const ChunkHead& chunk, std::byte* scratch,
                                                   int second_slabs, float* chunk_decays,
                                                   SplitSlab* split) {
  constexpr int kWidth = kSlabWidth<Element>;
  const int length = chunk.rows.length;
  auto& rows = *reinterpret_cast<ChunkPlaces*>(scratch);
  if (lane_index() == 0) {
    rows = {chunk.of(problem.k, problem.key_dim),
            chunk.of(problem.q, problem.key_dim),
            chunk.of(problem.g, problem.g.per_channel ? problem.key_dim : 0),
            chunk.of(problem.beta, problem.beta.per_channel ? problem.key_dim : 0),
            workspace.queries.offset(chunk.rows.batch, chunk.rows.first_row, chunk.head),
            chunk_decays,
            split};
  }
  __syncwarp();
  const int key_step = workspace.team * kSlabKeys;
  const auto slabs_of = [&](int first_key) {
    return Slabs<Element>(
        problem, scratch + sizeof(ChunkPlaces) + (first_key & key_step ? second_slabs : 0));
  };
  if (workspace.team == 1) {
    if (second_slabs == 0) {
      prefetch_rows(rows.decays, length);
      prefetch_rows(rows.betas, length);
    }
    prefetch_rows(rows.keys, length);
    prefetch_rows(rows.queries, length);
  }

  ChannelSums sums = {};
  float largest = 0;
  const int lead = second_slabs == 0 ? 0 : key_step;
#pragma unroll 1
  for (int first_key = place_in_team(workspace.team) * kSlabKeys - lead;
       first_key < problem.key_dim; first_key += key_step) {
    if (const int next_key = first_key + lead; next_key < problem.key_dim) {
      const Slabs<Element> next = slabs_of(next_key);
      load_slab<kWidth>(next.keys.data, rows.keys, next_key * sizeof(Element), length);
      load_slab<kWidth>(next.queries.data, rows.queries, next_key * sizeof(Element), length);
      next.decays.load(rows.decays, next_key, length);
      if (problem.beta.per_channel) {
        next.betas.load(rows.betas, next_key, length);
      }
    }
    ptx::commit_copies();
    if (first_key < 0) {
      continue;
    }
    lead == 0 ? ptx::wait_copies<0>() : ptx::wait_copies<1>();
    __syncwarp();
    const Slabs<Element> slabs = slabs_of(first_key);
#pragma unroll 1
    for (int channel = kRun * quad_lane(); channel < kSlabKeys; channel += 4 * kRun) {
      RunValues log2_decays;
      slabs.decays.read(channel, log2_decays);
      if (problem.g.present()) {
        largest = fmaxf(largest, activate_decays(problem, chunk, first_key + channel, log2_decays));
      }
      take_channels<Element>(problem, slabs, channel, log2_decays, sums,
                             rows.chunk_decays + first_key);
    }
    __syncwarp();
    if (kIsFloat<Element> && rows.split != nullptr) {
#pragma unroll 1
      for (int operand = kQueries; operand <= kWritingKeys; ++operand) {
        std::byte* keys = operand == kErasingKeys ? slabs.decays.data : slabs.keys.data;
        split_slab({operand == kQueries ? slabs.queries.data : keys, kWidth},
                   rows.split[(operand * problem.key_dim + first_key) / kSlabKeys]);
      }
    } else {
      const int64_t first = rows.first_decayed + first_key;
      store_slab<Element>(slabs.erasing_keys(), workspace.erasing_keys, first, length);
      store_slab<Element>(slabs.queries, workspace.queries, first, length);
      store_slab<Element>(slabs.keys, workspace.writing_keys, first, length);
    }
    __syncwarp();
  }
  gather_sums(sums, *reinterpret_cast<Gram*>(scratch));
  return largest;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
