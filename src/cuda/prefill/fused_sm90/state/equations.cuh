// The equations of one chunk with scalar gates, each as a step that a state warpgroup can take:
//
//     R = V - exp(G) K S      U = T R
//     O = exp(G) Q S + P U    S = exp(G_end) S + K^T beta exp(G_end - G) U
//
// beta scales the columns of A and P here, so U lacks it, and R takes one instruction an entry.
// The registers hold the transposes of S, R, U and O, so that every result is the next product's
// left operand. A step named issue_* only starts its products, and await_products() ends them.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/tile/range_scale.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
struct Equations {
  using Element = typename Shape::Element;
  using Value = typename Shape::Value;
  using TokenFragments = LeftFragment<Element>[kBlocks];

  // S and W may need scaling into fp16's range, and the results of their products scaling back. A
  // jump over rare code costs as much as dozens of multiplies, so there is only one for each,
  // unless the registers are too few for that.
  static constexpr bool kScales = std::is_same_v<Element, Half>;
  static constexpr bool kLacksRegisters = kScales && Shape::kValueGroups == 2;

  State& state;
  const Chunk& chunk;
  float whole_decay;  // exp(G_end) of a scalar gate
  const Stage<Shape>& stage;
  const Lane& lane;
  float& unit;  // of the state, which keeps W's scale until it is next read
  RangeScale state_scale = {};

  // K S, and then Q S if `reads` has the columns for it. S takes its decay here too, once it is
  // rounded for them.
  template <int kColumns>
  __device__ __forceinline__ void issue_reads(Accumulator<kColumns>& reads) {
    LeftFragment<Element> rounded_state[Shape::kSteps];
    const auto entry = [&](int e) { return state[e]; };
    round_entries(rounded_state, entry);
    if constexpr (kScales) {
      if (!is_in_range(rounded_state) | (unit != 1.0F)) [[unlikely]] {
        held_keys() *= unit;
        unit = 1.0F;
        state_scale = round_into_range(rounded_state, entry);
      }
    }
    pin(rounded_state);
    ptx::wgmma_fence();
    issue_gemm_nt(reads, rounded_state, keys());
    ptx::wgmma_commit();
    decay_state_here();
  }

  // R = V - exp(G) K S, once the reads are done. While they run, it loads V, which is zero without
  // `has_values`, and exp(G) of the first kAhead blocks of tokens.
  template <int kAhead, int kColumns>
  __device__ __forceinline__ Tf32Tokens await_residual(Accumulator<kColumns>& reads,
                                                       bool has_values = true) const {
    RightFragment<Value> values[kBlocks] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (has_values) {
        values[block] = load_right<Value>(values_address(block));
      }
    }
    TokenFactors key_scale;
    key_scale.load<0, kAhead>(stage.notes.scales.key_scale, lane);
    await_products(reads);
    key_scale.load<kAhead>(stage.notes.scales.key_scale, lane);
    undo_scaling(key_scale);
    return Tf32Tokens::of([&](int e) {
      const float2 pair = unpack<Value>(transposed(values[e / 8])[e / 2 % 4]);
      return (e % 2 == 0 ? pair.x : pair.y) - key_scale[e] * reads[e];
    });
  }

  // U = T R
  __device__ __forceinline__ void issue_update(TokenSums& update,
                                               const Tf32Tokens& residual) const {
    stage.solution.update.issue_product(update, residual, false);
  }

  // exp(G), with the queries' norms and the scale.
  __device__ __forceinline__ TokenFactors load_query_scale() const {
    TokenFactors scale;
    scale.load(stage.notes.scales.query_scale, lane);
    return scale;
  }

  // O = exp(G) Q S
  __device__ __forceinline__ TokenSums decayed_recall(const TokenSums& recalled,
                                                      TokenFactors query_scale) const {
    undo_scaling(query_scale);
    TokenSums output;
#pragma unroll
    for (int e = 0; e < TokenSums::kEntries; ++e) {
      output[e] = recalled[e] * query_scale[e];
    }
    pin(output);
    return output;
  }

  // beta exp(G_end - G), with the keys' norms.
  __device__ __forceinline__ TokenFactors load_end_weights() const {
    TokenFactors weights;
    weights.load(stage.notes.decay.end.weight, lane);
    return weights;
  }

  // U as the readout takes it. That holds -P.
  __device__ __forceinline__ Tf32Tokens for_readout(const TokenSums& update) const {
    return Tf32Tokens::of([&](int e) { return update[e] * -kTruncationGain; });
  }

  // O += P U
  __device__ __forceinline__ void issue_readout(TokenSums& output, const Tf32Tokens& update) const {
    stage.solution.readout.issue_product(output, update, true);
  }

  // W = beta exp(G_end - G) U
  __device__ __forceinline__ void weigh(TokenFragments& written, const TokenSums& update,
                                        const TokenFactors& end_weights) {
    const auto entry = [&](int e) { return update[e] * end_weights[e]; };
    round_entries(written, entry);
    if constexpr (kScales) {
      if (!is_in_range(written)) [[unlikely]] {
        const RangeScale scale = round_scaled(written, entry, state_scale.least_addend());
        held_keys() *= scale.down;
        unit = scale.up;
      }
    }
    pin(written);
  }

  // S += K^T W
  __device__ __forceinline__ void issue_write(const TokenFragments& written) const {
    pin(held_keys());
    ptx::wgmma_fence();
    issue_gemm_nn(held_keys(), written, keys());
    ptx::wgmma_commit();
  }

  // O takes V's place in the stage, from where the producer stores it.
  __device__ __forceinline__ void stage_output(const TokenSums& output) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const RightFragment<Value> rows = transposed(round_to<Value>(output.block(block)));
      store_fragment(values_address(block), rows);
    }
  }

  __device__ __forceinline__ void await_state() const {
    await_products(held_keys());
    if constexpr (kLacksRegisters) {
      rescale(held_keys(), unit);
      unit = 1.0F;
    }
  }

  // For the factors of a product with the rounded state.
  __device__ __forceinline__ void undo_scaling(TokenFactors& factors) const {
    if constexpr (kLacksRegisters) {
      rescale(factors, state_scale.up);
    } else {
      factors *= state_scale.up;
    }
  }

  // The keys after these stay zero.
  __device__ __forceinline__ Accumulator<Shape::kSteps * kBlock>& held_keys() const {
    return state.part<Shape::kSteps * kBlock>(0);
  }

  // Of 16 tokens of this warp's value columns.
  __device__ __forceinline__ uint32_t values_address(int block) const {
    return stage.tiles.values[lane.group].block_address(block, lane.warp,
                                                        kLacksRegisters ? lane.afresh() : lane);
  }

  __device__ __forceinline__ auto keys() const {
    return stage.tiles.rows_from(Tiles<Shape>::kKeys);
  }

  // The test always passes. Without a branch, ptxas sinks the multiplies to just before the write,
  // where they overlap nothing and cost registers.
  __device__ __forceinline__ void decay_state_here() const {
    if (!chunk.has(Chunk::kNoMore)) {
      held_keys() *= whole_decay;
    }
  }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
