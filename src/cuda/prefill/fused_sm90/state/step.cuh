// One chunk of the state loop: the steps of equations.cuh, in the order that the registers allow.
#pragma once

#include "cuda/prefill/fused_sm90/state/equations.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// K S, and then Q S.
struct BothReads : Accumulator<2 * kChunk> {
  __device__ __forceinline__ TokenSums& recalled() { return part<kChunk>(1); }
};

// The threads work while each product runs, which takes up to 32 more registers.
template <typename Shape>
__device__ __forceinline__ void run_overlapped(Equations<Shape>& step) {
  BothReads reads;
  step.issue_reads(reads);                                                   // K S and Q S
  const Tf32Tokens residual = step.template await_residual<kBlocks>(reads);  // R = V - exp(G) K S

  TokenSums update;
  const TokenFactors query_scale = step.load_query_scale();
  step.issue_update(update, residual);  // U = T R
  const TokenFactors end_weights = step.load_end_weights();
  TokenSums output = step.decayed_recall(reads.recalled(), query_scale);  // O = exp(G) Q S
  await_products(update);

  LeftFragment<typename Shape::Element> written[kBlocks];
  step.issue_readout(output, step.for_readout(update));  // O += P U
  step.weigh(written, update, end_weights);              // W = beta exp(G_end - G) U
  step.issue_write(written);                             // S = exp(G_end) S + K^T W
  await_products<1>(output);
  step.stage_output(output);
  step.await_state();
}

// Of two state warpgroups, the second issues after the first. In step, they would both wait for the
// tensor cores and then both leave them idle.
template <typename Shape, typename Issue>
__device__ __forceinline__ void stagger(const Stage<Shape>& stage, const Lane& lane,
                                        const Issue& issue) {
  const int barrier = kStaggerBarriers + static_cast<int>(stage.number % 2);
  if (Shape::kValueGroups == 2 && lane.group == 1) {
    ptx::sync_threads(barrier, 2 * kGroupThreads);
  }
  issue();
  if (Shape::kValueGroups == 2 && lane.group == 0) {
    ptx::arrive_threads(barrier, 2 * kGroupThreads);
  }
}

// Little is loaded before it is needed, and the products only overlap the output's store.
template <typename Shape>
__device__ __forceinline__ void run_in_few_registers(Equations<Shape>& step) {
  BothReads reads;
  stagger(step.stage, step.lane, [&] { step.issue_reads(reads); });  // K S and Q S

  TokenSums update;
  step.issue_update(update, step.template await_residual<kBlocks / 2>(reads));  // U = T R
  await_products();
  TokenSums output =
      step.decayed_recall(reads.recalled(), step.load_query_scale());  // O = exp(G) Q S

  pin(update);
  Tf32Tokens readout_update;
  if constexpr (!Equations<Shape>::kLacksRegisters) {
    readout_update = step.for_readout(update);
  }
  const TokenFactors end_weights = step.load_end_weights();

  LeftFragment<typename Shape::Element> written[kBlocks];
  step.weigh(written, update, end_weights);           // W = beta exp(G_end - G) U
  if constexpr (Equations<Shape>::kLacksRegisters) {  // testing W's range needs them
    readout_update = step.for_readout(update);
  }
  step.issue_readout(output, readout_update);  // O += P U
  step.issue_write(written);                   // S = exp(G_end) S + K^T W
  await_products<1>(output);
  step.stage_output(output);
  step.await_state();
}

// A chunk without outputs.
template <typename Shape>
__device__ __forceinline__ void run_silent(Equations<Shape>& step) {
  TokenSums stored;
  step.issue_reads(stored);  // K S

  TokenSums update;
  constexpr int kAhead = Shape::kSummarises ? 0 : kBlocks;  // a summary has few registers
  const bool has_values = !is_transition<Shape>();
  step.issue_update(update, step.template await_residual<kAhead>(stored, has_values));  // U = T R
  const TokenFactors end_weights = step.load_end_weights();
  await_products(update);

  LeftFragment<typename Shape::Element> written[kBlocks];
  step.weigh(written, update, end_weights);  // W = beta exp(G_end - G) U
  step.issue_write(written);                 // S = exp(G_end) S + K^T W
  step.await_state();
}

template <bool kOutputs, typename Shape>
__device__ __forceinline__ void run_chunk(State& state, float& unit, const Chunk& chunk,
                                          float whole_decay, const Stage<Shape>& stage,
                                          const Lane& lane) {
  constexpr int kRegistersToOverlap = 224;
  Equations<Shape> step{state, chunk, whole_decay, stage, lane, unit};
  if constexpr (!kOutputs) {
    run_silent(step);
  } else if constexpr (Shape::kRegisters.state >= kRegistersToOverlap) {
    run_overlapped(step);
  } else {
    run_in_few_registers(step);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
