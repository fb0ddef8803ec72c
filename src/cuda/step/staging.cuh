// Turns one token of the caller's tensors into a record (core/record.hpp). One warp does a token.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/record.hpp"
#include "cuda/tile/gates.cuh"

namespace deltarule::detail::gpu {

// A value head, and the q/k head that it reads.
struct Head {
  int value;
  int key;

  // TokenView::head_of without its divisions.
  [[nodiscard]] __device__ __forceinline__ int in(const Problem& problem,
                                                  const TokenView& view) const {
    return view.heads == problem.value_heads ? value : key;
  }
};

// A row of any float type. Loading and widening are apart so that many loads can be in flight.
struct Row {
  const char* data;
  int dtype;

  [[nodiscard]] __device__ __forceinline__ uint32_t load(int index, bool wanted) const {
    uint32_t bits = 0;
    if (wanted && dtype == DELTARULE_F32) {
      bits = reinterpret_cast<const uint32_t*>(data)[index];
    }
    if (wanted && dtype > DELTARULE_F32) {
      bits = reinterpret_cast<const uint16_t*>(data)[index];
    }
    return bits;
  }

  [[nodiscard]] __device__ __forceinline__ float widen(uint32_t bits) const {
    const float wide = __uint_as_float(bits << (dtype == DELTARULE_BF16 ? 16U : 0U));
    return dtype == DELTARULE_F16 ? __half2float(__ushort_as_half(static_cast<uint16_t>(bits)))
                                  : wide;
  }
};

__device__ __forceinline__ Row row_at(const void* data, int dtype, int64_t offset) {
  return {static_cast<const char*>(data) + (offset << (dtype == DELTARULE_F32 ? 2 : 1)), dtype};
}

struct TokenPlace {
  int64_t batch;
  int64_t row;
  Head head;

  [[nodiscard]] __device__ __forceinline__ int64_t offset(const Problem& problem,
                                                          const TokenView& view) const {
    return batch * view.batch_stride + row * view.token_stride +
           head.in(problem, view) * view.head_stride;
  }
  [[nodiscard]] __device__ __forceinline__ Row of(const Problem& problem, const TokenView& view,
                                                  int first = 0) const {
    return row_at(view.data, view.dtype, offset(problem, view) + first);
  }
};

// The value columns of a record: `count` of the head's from `first` on, then zeros.
struct Columns {
  int first;
  int count;
};

struct Projections {
  Row query;
  Row key;
  Row value;  // from Columns::first on
};

__device__ __forceinline__ Projections projections_at(const Problem& problem,
                                                      const TokenPlace& place, int first_column) {
  return {place.of(problem, problem.q), place.of(problem, problem.k),
          place.of(problem, problem.v, first_column)};
}

__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  return value;
}

// A lane's four of 128 consecutive channels.
struct LaneChannels {
  static constexpr int kSpan = 128;
  Row row;
  uint32_t bits[4] = {};

  static __device__ __forceinline__ int channel(int base, int index) {
    return base + 32 * index + static_cast<int>(threadIdx.x % 32);
  }
  __device__ __forceinline__ void load(int base, int count) {
    const Row own = row_at(row.data, row.dtype, channel(base, 0));
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      bits[index] = own.load(32 * index, channel(base, index) < count);
    }
  }
  [[nodiscard]] __device__ __forceinline__ float operator[](int index) const {
    return row.widen(bits[index]);
  }
  // Stores make(index) in the channels below `count`.
  template <typename Make>
  static __device__ __forceinline__ void store(float* destination, int base, int count, Make make) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float value = make(index);
      if (channel(base, index) < count) {
        destination[channel(base, index)] = value;
      }
    }
  }
};

// One token's gates as they lie in memory, with the scalar ones on their way into registers.
struct RawGates {
  Row g;
  Row beta;
  Row a_log;
  Row dt_bias;
  uint32_t g_bits;
  uint32_t beta_bits;
  uint32_t a_log_bits;
  uint32_t dt_bias_bits;

  __device__ __forceinline__ RawGates(const Problem& problem, const TokenPlace& place)
      : g(place.of(problem, problem.g)),
        beta(place.of(problem, problem.beta)),
        a_log(parameter_row(problem.a_log, place.head.in(problem, problem.g))),
        dt_bias(parameter_row(problem.dt_bias, place.head.in(problem, problem.g))),
        g_bits(g.load(0, true)),
        beta_bits(beta.load(0, true)),
        a_log_bits(a_log.load(0, true)),
        dt_bias_bits(dt_bias.load(0, true)) {}

  static __device__ __forceinline__ Row parameter_row(const ParameterView& view, int head) {
    return row_at(view.data, view.dtype, head * view.head_stride);
  }
  [[nodiscard]] __device__ __forceinline__ float decay(const Problem& problem, float raw,
                                                       float bias) const {
    const float rate = ptx::exp2(kLog2E * a_log.widen(a_log_bits));
    return ptx::exp2(kLog2E * log_decay(problem, raw, rate, bias));
  }
  [[nodiscard]] __device__ __forceinline__ float scalar_decay(const Problem& problem) const {
    if (problem.g.per_channel) {
      return kDecayPerChannel;
    }
    return problem.g.present() ? decay(problem, g.widen(g_bits), dt_bias.widen(dt_bias_bits))
                               : 1.0F;
  }
  [[nodiscard]] __device__ __forceinline__ float scalar_beta(const Problem& problem) const {
    return problem.beta.present() && !problem.beta.per_channel
               ? erase_gate(problem, beta.widen(beta_bits))
               : 1.0F;
  }
};

// `projections` may be the record's own rows.
template <int kKeys>
__device__ __forceinline__ void stage_token(const Problem& problem, const TokenPlace& place,
                                            const Projections& projections, Columns columns,
                                            const RecordLayout& layout, float* record) {
  const RawGates gates(problem, place);
  const int key_dim = problem.key_dim;
  const int padded_columns = layout.decay - layout.value;
  float key_squares = 0.0F;
  float query_squares = 0.0F;
#pragma unroll 1
  for (int base = 0; base < max(kKeys, padded_columns); base += LaneChannels::kSpan) {
    LaneChannels query{projections.query};
    LaneChannels key{projections.key};
    LaneChannels value{projections.value};
    LaneChannels g{gates.g};
    LaneChannels bias{gates.dt_bias};
    LaneChannels erase{gates.beta};
    LaneChannels write{gates.beta};
    query.load(base, key_dim);
    key.load(base, key_dim);
    value.load(base, columns.count);
    if (problem.g.per_channel) {
      g.load(base, key_dim);
      if (problem.dt_bias.channel_stride != 0) {
        bias.load(base, key_dim);
      }
    }
    if (problem.beta.per_channel) {
      write.row = place.of(problem, problem.w, columns.first);
      erase.load(base, key_dim);
      write.load(base, columns.count);
    }

    LaneChannels::store(record + layout.query, base, kKeys, [&](int index) {
      query_squares = fmaf(query[index], query[index], query_squares);
      return query[index];
    });
    LaneChannels::store(record + RecordLayout::kKey, base, kKeys, [&](int index) {
      key_squares = fmaf(key[index], key[index], key_squares);
      return key[index];
    });
    if (problem.g.per_channel) {
      const float head_bias = gates.dt_bias.widen(gates.dt_bias_bits);
      LaneChannels::store(record + layout.decay, base, kKeys, [&](int index) {
        return gates.decay(problem, g[index],
                           problem.dt_bias.channel_stride != 0 ? bias[index] : head_bias);
      });
    }
    if (problem.beta.per_channel) {
      LaneChannels::store(record + layout.erase, base, kKeys, [&](int index) {
        return erase_gate(problem, erase[index]) * key[index];
      });
      LaneChannels::store(record + layout.value, base, padded_columns,
                          [&](int index) { return write[index] * value[index]; });
    } else {
      const float beta = gates.scalar_beta(problem);
      LaneChannels::store(record + layout.value, base, padded_columns,
                          [&](int index) { return beta * value[index]; });
    }
  }

  RecordScales scales{gates.scalar_decay(problem), gates.scalar_beta(problem), 1.0F,
                      static_cast<float>(problem.scale)};
  if (problem.l2_norm) {
    constexpr auto kEpsilon = static_cast<float>(kL2NormEpsilon);
    scales.key = ptx::rsqrt(sum_over_warp(key_squares) + kEpsilon);
    scales.erase *= scales.key;
    scales.query *= ptx::rsqrt(sum_over_warp(query_squares) + kEpsilon);
  }
  if (threadIdx.x % 32 == 0) {
    *reinterpret_cast<RecordScales*>(record) = scales;
  }
}

}  // namespace deltarule::detail::gpu
