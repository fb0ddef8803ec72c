// A chunk's products under a per-channel decay, and the decayed rows that will meet the state.
//
// The decay between two tokens is split at the boundary of the aligned blocks that separate them,
// so both factors are at most 1 whatever the gates: no floor, no difference of running sums.
// A lane holds a run of four tokens and multiplies those pairs itself. Three rounds on tensor cores
// then join neighbouring blocks of 4, 8 and 16 tokens, and leave the rows decayed to the chunk's
// ends.
#pragma once

#include "cuda/sm80/gram.cuh"
#include "cuda/sm80/workspace.hpp"
#include "cuda/tile/gates.cuh"

namespace deltarule::detail::sm80 {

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

// A gate of either type, four channels at a time.
template <typename Element>
struct GateReader {
  Rows rows;
  bool is_float;
  RowPieces pieces;

  __device__ __forceinline__ GateReader(const TokenView& view, const ChunkHead& chunk, int channels)
      : rows(chunk.of(view, view.per_channel ? channels : 0)),
        is_float(kIsFloat<Element> || view.dtype == DELTARULE_F32),
        pieces{} {
    prefetch_rows(rows, chunk.rows.length);
  }

  __device__ __forceinline__ void load(int length, int channel) {
    if (is_float) {
      pieces.load<16>(rows, kRun * quad_index(), 1, length, 4 * channel);
    } else {
      pieces.load<8>(rows, kRun * quad_index(), 1, length, 2 * channel);
    }
  }

  __device__ __forceinline__ void widen(RunValues& values) const {
#pragma unroll
    for (int index = 0; index < kRun * kRun; ++index) {
      const int channel = index / kRun;
      const int token = index % kRun;
      values[channel][token] = is_float ? pieces.element<float>(token, channel)
                                        : pieces.element<Element>(token, channel);
    }
  }
};

// Turns raw gates into log2 decays, 0 past the chunk's end. Returns the largest.
__device__ __forceinline__ float activate_decays(const Problem& problem, const ChunkHead& chunk,
                                                 int first_channel, RunValues& gates) {
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
    const int gate_head = problem.g.head_of(chunk.head);
    const float rate = gpu::gate_rate(problem, gate_head);
#pragma unroll
    for (int channel = 0; channel < kRun; ++channel) {
      const float bias = gpu::load_parameter(problem.dt_bias, gate_head,
                                             min(first_channel + channel, problem.key_dim - 1));
#pragma unroll
      for (float& gate : gates[channel]) {
        gate = gpu::log_decay(problem, gate, rate, bias);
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
      gate = present ? gpu::kLog2E * (gate > problem.gate_cap ? problem.gate_cap : gate) : 0.0F;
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
    return kSplit ? x : gpu::rounding_to_tf32(x);
  };
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const int token = 2 * pair;
    const gpu::LeftOperand<kSplit> rows({pick(first.query[token], first.writing[token]),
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
__device__ __forceinline__ void store_decayed(const Rows& rows, int length, int channel,
                                              const DecayedRun (&runs)[kRun],
                                              float (DecayedRun::*operand)[kRun]) {
#pragma unroll
  for (int token = 0; token < kRun; ++token) {
    const int row = kRun * quad_index() + token;
    const float4 x = {(runs[0].*operand)[token], (runs[1].*operand)[token],
                      (runs[2].*operand)[token], (runs[3].*operand)[token]};
    std::byte* destination = rows.row(row) + channel * sizeof(Element);
    if (row < length) {
      if constexpr (kIsFloat<Element>) {
        *reinterpret_cast<float4*>(destination) = x;
      } else {
        *reinterpret_cast<uint2*>(destination) = {gpu::pack<Element>(x.x, x.y),
                                                  gpu::pack<Element>(x.z, x.w)};
      }
    }
  }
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
      if (other_run < quad_index()) {
        gram.query_key[first_token + token][kRun * other_run + column] = sum;
      } else if (other_run > quad_index()) {
        gram.key_key[kRun * other_run + column][first_token + token] = sum;
      }
    }
  }
}

// Also writes the decayed rows and `chunk_decays`. Returns the largest log decay that this lane
// saw.
template <typename Element, bool kChannelBeta>
__device__ __forceinline__ float form_channel_gram(const Problem& problem,
                                                   const Workspace& workspace,
                                                   const ChunkHead& chunk, Gram& gram,
                                                   float* chunk_decays) {
  constexpr int kPieceBytes = kRun * sizeof(Element);
  const int length = chunk.rows.length;
  const int first_token = kRun * quad_index();
  const Rows key_rows = chunk.of(problem.k, problem.key_dim);
  const Rows query_rows = chunk.of(problem.q, problem.key_dim);
  prefetch_rows(key_rows, length);
  prefetch_rows(query_rows, length);
  GateReader<Element> decay_reader(problem.g, chunk, problem.key_dim);
  GateReader<Element> beta_reader(problem.beta, chunk, problem.key_dim);
  const Rows erasing_out = chunk.of(workspace.erasing_keys, 0);
  const Rows queries_out = chunk.of(workspace.queries, 0);
  const Rows writing_out = chunk.of(workspace.writing_keys, 0);

  ChannelSums sums = {};
  float largest = 0;
#pragma unroll 1
  for (int step = 0; step < problem.key_dim; step += kKeyStep) {
    const int first_channel = step + kRun * quad_lane();
    RowPieces keys;
    RowPieces queries;
    RunValues decays;
    RunValues betas;
    decay_reader.load(length, first_channel);
    keys.load<kPieceBytes>(key_rows, first_token, 1, length, first_channel * sizeof(Element));
    queries.load<kPieceBytes>(query_rows, first_token, 1, length, first_channel * sizeof(Element));
    if constexpr (kChannelBeta) {
      beta_reader.load(length, first_channel);
      beta_reader.widen(betas);
    }
    decay_reader.widen(decays);
    if (kChannelBeta && problem.g.present() && !problem.g.per_channel) {
#pragma unroll
      for (int token = 0; token < kRun; ++token) {
        decays[0][token] = decays[1][token] = decays[2][token] = decays[3][token] =
            gpu::load_element(decay_reader.rows.row(min(first_token + token, length - 1)),
                              problem.g.dtype, 0);
      }
    }
    if (!kChannelBeta || problem.g.present()) {
      largest = fmaxf(largest, activate_decays(problem, chunk, first_channel, decays));
    }
    if (kChannelBeta && problem.beta_activation != DELTARULE_BETA_IDENTITY) {
#pragma unroll
      for (int index = 0; index < kRun * kRun; ++index) {
        float& beta = betas[index / kRun][index % kRun];
        beta = gpu::erase_gate(problem, beta);
      }
    }

    DecayedRun runs[kRun];
#pragma unroll
    for (int channel = 0; channel < kRun; ++channel) {
#pragma unroll
      for (int token = 0; token < kRun; ++token) {
        const float key = keys.element<Element>(token, channel);
        runs[channel].erasing[token] = kChannelBeta ? betas[channel][token] * key : key;
        runs[channel].query[token] = queries.element<Element>(token, channel);
        runs[channel].writing[token] = key;
      }
      decay_within_run(decays[channel], runs[channel], sums);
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

    store_decayed<Element>(erasing_out, length, first_channel, runs, &DecayedRun::erasing);
    store_decayed<Element>(queries_out, length, first_channel, runs, &DecayedRun::query);
    store_decayed<Element>(writing_out, length, first_channel, runs, &DecayedRun::writing);
    if (quad_index() == 0) {
      *reinterpret_cast<float4*>(chunk_decays + first_channel) = {
          ptx::exp2(runs[0].log2_decay), ptx::exp2(runs[1].log2_decay),
          ptx::exp2(runs[2].log2_decay), ptx::exp2(runs[3].log2_decay)};
    }
  }
  gather_sums(sums, gram);
  return largest;
}

}  // namespace deltarule::detail::sm80
