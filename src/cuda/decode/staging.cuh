// Turns one token of the caller's tensors into a record (core/record.hpp). One warp does a token,
// four channels to a lane.
#pragma once

#include <cstdint>

#include "core/record.hpp"
#include "core/sequence.hpp"
#include "cuda/decode/row.cuh"
#include "cuda/ops/gates.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kChannelsPerWarp = 128;

__device__ __forceinline__ int first_channel_of_lane() {
  return static_cast<int>(threadIdx.x % 32 * 4);
}

// A value head, and the q/k head that it reads.
struct Head {
  int value;
  int key;

  // TokenView::head_of without its divisions.
  [[nodiscard]] __device__ __forceinline__ uint32_t in(const Problem& problem,
                                                       const TokenView& view) const {
    return view.heads == problem.value_heads ? value : key;
  }
};

struct TokenPlace {
  uint32_t batch;
  uint32_t row;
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
  [[nodiscard]] __device__ __forceinline__ Row of(const Problem& problem,
                                                  const ParameterView& view) const {
    return row_at(view.data, view.dtype, head.in(problem, problem.g) * view.head_stride);
  }
};

__device__ __forceinline__ TokenPlace place_of(const Sequence& sequence, int token, Head head) {
  return {static_cast<uint32_t>(sequence.batch), static_cast<uint32_t>(sequence.first_row + token),
          head};
}

// One token's rows. Those with channels start at the key `channel` or at the value `column`.
struct TokenRows {
  Row query, key, value, g, beta, w, a_log, dt_bias;

  __device__ __forceinline__ TokenRows(const Problem& problem, const TokenPlace& place, int channel,
                                       int column) {
    query = place.of(problem, problem.q, channel);
    key = place.of(problem, problem.k, channel);
    value = place.of(problem, problem.v, column);
    g = place.of(problem, problem.g, problem.g.per_channel ? channel : 0);
    beta = place.of(problem, problem.beta, problem.beta.per_channel ? channel : 0);
    w = place.of(problem, problem.w, column);
    a_log = place.of(problem, problem.a_log);
    dt_bias = place.of(problem, problem.dt_bias).from(channel * problem.dt_bias.channel_stride);
  }
};

// For a warp that stages the token, v and w from `first_column` on.
__device__ __forceinline__ TokenRows rows_of_lane(const Problem& problem, const TokenPlace& place,
                                                  int first_column) {
  return {problem, place, first_channel_of_lane(), first_column + first_channel_of_lane()};
}

__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  return value;
}

__device__ __forceinline__ float add_squares(float sum, const Four& values) {
#pragma unroll
  for (const float value : values.at) {
    sum = fmaf(value, value, sum);
  }
  return sum;
}

// The gates of a token that are one number for the head; the others read as zeros.
struct ScalarGates {
  RawScalar g, beta, a_log, dt_bias;

  __device__ __forceinline__ ScalarGates(const Problem& problem, const TokenRows& rows)
      : g(rows.g, !problem.g.per_channel),
        beta(rows.beta, !problem.beta.per_channel),
        a_log(rows.a_log),
        dt_bias(rows.dt_bias, problem.dt_bias.channel_stride == 0) {}

  // Turns raw gates into decays. `biases` are added to the head's.
  template <int kCount>
  __device__ __forceinline__ void to_decays(const Problem& problem, float (&gates)[kCount],
                                            const float (&biases)[kCount]) const {
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
      const float rate = gate_rate(a_log.value());
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        gates[index] = log_decay(problem, gates[index], rate, biases[index] + dt_bias.value());
      }
    }
#pragma unroll
    for (float& gate : gates) {
      gate = ptx::exp2(kLog2E * (gate > problem.gate_cap ? problem.gate_cap : gate));
    }
  }
  [[nodiscard]] __device__ __forceinline__ float head_decay(const Problem& problem) const {
    float decay[1] = {g.value()};
    to_decays(problem, decay, {0.0F});
    const float of_head = problem.g.present() ? decay[0] : 1.0F;
    return problem.g.per_channel ? kDecayPerChannel : of_head;
  }
  [[nodiscard]] __device__ __forceinline__ float head_beta(const Problem& problem) const {
    const float gate = erase_gate(problem, beta.value());
    return problem.beta.present() && !problem.beta.per_channel ? gate : 1.0F;
  }
};

// Four channels of a token's key side, `base` past the start of its rows, which hold `keys` more.
template <bool kVectorised>
struct RawKeys {
  RawFour<kVectorised> query, key, g, dt_bias, beta;

  __device__ __forceinline__ RawKeys(const Problem& problem, const TokenRows& rows, int base,
                                     int keys, bool channel_gates)
      : query(rows.query.from(base), keys - base), key(rows.key.from(base), keys - base) {
    if (channel_gates) {
      const int64_t stride = problem.dt_bias.channel_stride;
      g = {rows.g.from(base), problem.g.per_channel ? keys - base : 0};
      dt_bias = {rows.dt_bias.from(base * stride), stride != 0 ? keys - base : 0, stride};
      beta = {rows.beta.from(base), problem.beta.per_channel ? keys - base : 0};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Four decays(const Problem& problem,
                                                       const ScalarGates& gates) const {
    Four values = g.values();
    gates.to_decays(problem, values.at, dt_bias.values().at);
    return values;
  }
  // beta * k
  [[nodiscard]] __device__ __forceinline__ Four erasing(const Problem& problem,
                                                        const Four& keys) const {
    Four gates = beta.values();
    if (problem.beta_activation != DELTARULE_BETA_IDENTITY) {
      gates = four_of([&](int index) { return erase_gate(problem, gates.at[index]); });
    }
    return four_of([&](int index) { return gates.at[index] * keys.at[index]; });
  }
};

// kChannelGates is false only if neither g nor beta has channels.
template <int kKeys, bool kVectorised, bool kChannelGates>
class TokenStager {
 public:
  __device__ __forceinline__ TokenStager(const Problem& problem, const TokenRows& rows, int columns,
                                         const RecordLayout& layout, float* record)
      : problem_(problem),
        rows_(rows),
        layout_(layout),
        gates_(problem, rows),
        record_(record),
        columns_(columns) {}

  // Calls meanwhile() while the token's first loads are on their way.
  template <typename Meanwhile>
  __device__ __forceinline__ void stage(const Meanwhile& meanwhile) {
#pragma unroll
    for (int base = 0; base < kKeys; base += kChannelsPerWarp) {
      // Every load is issued before the first use of any.
      const RawKeys<kVectorised> keys(problem_, rows_, base,
                                      problem_.key_dim - first_channel_of_lane(), kChannelGates);
      const RawValues values = load_values(base);
      if (base == 0) {
        meanwhile();
      }
      store_keys(keys, base);
      store_values(values, base);
    }
    store_scales();
#pragma unroll 1
    for (int base = max(kKeys, kChannelsPerWarp); base < columns_; base += kChannelsPerWarp) {
      store_values(load_values(base), base);
    }
  }

 private:
  struct RawValues {
    RawFour<kVectorised> value, w;
  };

  [[nodiscard]] __device__ __forceinline__ bool channel_decay() const {
    return kChannelGates && problem_.g.per_channel;
  }
  [[nodiscard]] __device__ __forceinline__ bool channel_erase() const {
    return kChannelGates && problem_.beta.per_channel;
  }

  [[nodiscard]] __device__ __forceinline__ RawValues load_values(int base) const {
    const int left = columns_ - base - first_channel_of_lane();
    return {{rows_.value.from(base), left}, {rows_.w.from(base), channel_erase() ? left : 0}};
  }

  __device__ __forceinline__ void store_keys(const RawKeys<kVectorised>& raw, int base) {
    const int channel = base + first_channel_of_lane();
    const auto store = [&](int row, const Four& values) {
      if (kKeys >= kChannelsPerWarp || channel < kKeys) {
        store_four(record_ + row + channel, values);
      }
    };
    const Four query = raw.query.values();
    const Four key = raw.key.values();
    query_squares_ = add_squares(query_squares_, query);
    key_squares_ = add_squares(key_squares_, key);
    store(layout_.query, query);
    store(RecordLayout::kKey, key);
    if (channel_decay()) {
      store(layout_.decay, raw.decays(problem_, gates_));
    }
    if (channel_erase()) {
      store(layout_.erase, raw.erasing(problem_, key));
    }
  }

  __device__ __forceinline__ void store_values(const RawValues& raw, int base) const {
    const int channel = base + first_channel_of_lane();
    const Four value = raw.value.values();
    const Four w = raw.w.values();
    const float beta = gates_.head_beta(problem_);
    if (channel < layout_.decay - layout_.value) {
      store_four(record_ + layout_.value + channel, four_of([&](int index) {
                   return (channel_erase() ? w.at[index] : beta) * value.at[index];
                 }));
    }
  }

  __device__ __forceinline__ void store_scales() const {
    RecordScales scales{gates_.head_decay(problem_), gates_.head_beta(problem_), 1.0F,
                        static_cast<float>(problem_.scale)};
    if (problem_.l2_norm) {
      constexpr auto kEpsilon = static_cast<float>(kL2NormEpsilon);
      const float key_squares = sum_over_warp(key_squares_);
      const float query_squares = sum_over_warp(query_squares_);
      scales.key = ptx::rsqrt(key_squares + kEpsilon);
      scales.erase *= scales.key;
      scales.query *= ptx::rsqrt(query_squares + kEpsilon);
    }
    if (threadIdx.x % 32 == 0) {
      store_four(record_, {{scales.decay, scales.erase, scales.key, scales.query}});
    }
  }

  const Problem& problem_;
  const TokenRows& rows_;
  const RecordLayout& layout_;
  ScalarGates gates_;
  float* record_;
  int columns_;
  float key_squares_ = 0.0F;
  float query_squares_ = 0.0F;
};

// The record's value row gets `columns` values, then zeros. `rows` may point into the record.
template <int kKeys, bool kVectorised, typename Meanwhile>
__device__ __forceinline__ void stage_token(const Problem& problem, const TokenRows& rows,
                                            int columns, const RecordLayout& layout, float* record,
                                            const Meanwhile& meanwhile) {
  if (kVectorised && problem.variant == Variant::kScalar) {
    TokenStager<kKeys, kVectorised, false>(problem, rows, columns, layout, record).stage(meanwhile);
  } else {
    TokenStager<kKeys, kVectorised, true>(problem, rows, columns, layout, record).stage(meanwhile);
  }
}

}  // namespace deltarule::detail::gpu
