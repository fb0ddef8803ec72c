// The producer of a block with two state warpgroups, which has none left for it. The preparing
// warps take its steps where they would otherwise wait. Those that work on chunk n do this:
//
//     while Q K^T runs           load the keys of n + 1, store the output of n - 2, and fetch the
//                                gates of n + 3
//     once P is stored           load the values of n + 1, and find n + 4
//     while K K^T runs           activate the gates of n + 2
//     while others complete T    sum them
//
// So n starts below zero, and a step is left out if its chunk is.
#pragma once

#include "cuda/prefill/fused_sm90/producer/gates.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"
#include "cuda/ptx/opaque.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
class Steps {
 public:
  static constexpr int32_t kFirstNumber = -4;

  __device__ __forceinline__ Steps(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                   int32_t number)
      : arguments_(arguments), pipeline_(pipeline), number_(number) {}

  __device__ __forceinline__ void during_readout(const Lane& lane) const {
    if (lane.warp == kKeysWarp) {
      load_tiles(number_ + 1);
    } else if (lane.warp == kValuesWarp) {
      store_outputs(number_ - 2, lane);
    } else {
      fetch_gates(number_ + 3, lane);
    }
  }

  __device__ __forceinline__ void after_readout(const Lane& lane) const {
    if (lane.warp == kLightestWarp) {
      find_chunk(number_ + 4, lane);
      if (number_ + 1 >= 0) {
        pipeline_.stage(number_ + 1).notes.loaded.arrive();  // passes the scheduler on
      }
    } else if (lane.warp == kValuesWarp && number_ + 1 >= 0) {
      const Stage<Shape> stage = pipeline_.stage(number_ + 1);
      const Chunk chunk = stage.notes.chunk;
      load_values(arguments_, stage, chunk);
      prefetch_state<Shape>(arguments_, chunk);
    }
  }

  // A barrier of the warpgroup must come between these two.
  __device__ __forceinline__ void during_update(const Lane& lane) const {
    if (lane.warp != kKeysWarp && lane.warp != kValuesWarp && number_ + 2 >= 0) {
      activate_gates(number_ + 2, lane);
    }
  }

  __device__ __forceinline__ void after_update(const Lane& lane) const {
    if (lane.warp == kLightestWarp && number_ + 2 >= 0) {
      finish_gates(number_ + 2, lane);
    }
  }

  // In place of `after_readout`, if there is no such chunk.
  __device__ __forceinline__ void drain(const Lane& lane) const {
    ptx::wait_copies<0>();
    if (lane.warp == kValuesWarp) {
      store_outputs(number_ - 1, lane);
      if (ptx::elect_one()) {
        ptx::wait_box_stores();
      }
    }
  }

 private:
  // The first warp has the least of both triangles.
  enum Warp { kLightestWarp, kValuesWarp, kKeysWarp };

  __device__ __forceinline__ StagedGates& gates_of(uint32_t number) const {
    return pipeline_.staged_gates[number % Shape::kStagedChunks];
  }

  __device__ __forceinline__ void find_chunk(int32_t number, const Lane& lane) const {
    // Always the first. If one lane stores to a fixed place, ptxas takes the whole loop for
    // divergent, and it runs 8% slower.
    auto& scheduler = pipeline_.notes[ptx::opaque(number) < 0 ? 1 : 0].scheduler;
    if (lane.index == 0) {
      scheduler.advance(arguments_, 1);
    }
    __syncwarp();
    copy_chunk(pipeline_.stage(number).notes.chunk, scheduler.chunk, lane);
  }

  __device__ __forceinline__ void fetch_gates(int32_t number, const Lane& lane) const {
    if (number < 0) {
      return;
    }
    const Problem& problem = arguments_.problem;
    const Chunk chunk = pipeline_.stage(number).notes.chunk;
    StagedGates& gates = gates_of(number);
    const bool decays = lane.warp == kLightestWarp;
    const TokenView& view = decays ? problem.g : problem.beta;
    const GateRows rows(view, decays ? chunk.decay_head : chunk.erase_head, chunk, lane);
    StagedPair& pair = (decays ? gates.decays : gates.betas)[lane.index].raw;
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      pair.fetch(token, {rows.tokens[token], view.dtype}, 2 * lane.index + token < chunk.count);
    }
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && decays && lane.index == 0) {
      gates.rates.fetch(0, parameter_of(problem.a_log, chunk), chunk.count > 0);
      gates.rates.fetch(1, parameter_of(problem.dt_bias, chunk), chunk.count > 0);
    }
    ptx::commit_copies();
  }

  // By the warps that fetched them.
  __device__ __forceinline__ void activate_gates(int32_t number, const Lane& lane) const {
    const Problem& problem = arguments_.problem;
    StagedGates& gates = gates_of(number);
    ptx::wait_copies<0>();
    if (lane.warp == kLightestWarp) {
      __syncwarp();
      StagedGates::Pair& pair = gates.decays[lane.index];
      const float2 rates = {gates.rates.value(0, problem.a_log.dtype),
                            gates.rates.value(1, problem.dt_bias.dtype)};
      pair.ready = activate_decays(pair.raw.values(problem.g.dtype), rates, problem);
    } else {
      StagedGates::Pair& pair = gates.betas[lane.index];
      pair.ready = activate_betas(pair.raw.values(problem.beta.dtype), problem);
    }
  }

  __device__ __forceinline__ void finish_gates(int32_t number, const Lane& lane) const {
    Notes<Shape>& notes = pipeline_.stage(number).notes;
    const StagedGates& staged = gates_of(number);
    const TokenGates gates{staged.decays[lane.index].ready, staged.betas[lane.index].ready};
    const int count = notes.chunk.count;
    publish_gates(sum_gates(gates, count, lane), count, arguments_.scale, notes, lane);
    notes.loaded.arrive();
  }

  __device__ __forceinline__ void load_tiles(int32_t number) const {
    if (number < 0) {
      return;
    }
    const Stage<Shape> stage = pipeline_.stage(number);
    const Chunk chunk = stage.notes.chunk;
    pipeline_.wait_consumed(number, Shape::kStages);
    ptx::fence_async_proxy();
    if (chunk.count > 0 && ptx::elect_one()) {
      load_keys(arguments_, stage, chunk);
    }
    stage.notes.loaded.arrive();
  }

  __device__ __forceinline__ void store_outputs(int32_t number, const Lane& lane) const {
    if (number < 0) {
      return;
    }
    const Stage<Shape> stage = pipeline_.stage(number);
    stage.notes.consumed.wait(stage.phase);
    ptx::fence_async_proxy();  // for the state warpgroups, which spares them the wait
    store_values(arguments_, arguments_.problem.out, stage, lane);
    __syncwarp();
  }

  const Arguments& arguments_;
  Pipeline<Shape>& pipeline_;
  int32_t number_;
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
