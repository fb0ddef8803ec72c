// The preparing role for per-channel gates. Each warpgroup owns one stage, and each of its warps
// one block of that stage's chunk. Its rows come through registers, so it starts before the stage
// is free.
#pragma once

#include "cuda/prefill/fused_sm90/layer/normalise_outputs.cuh"
#include "cuda/prefill/fused_sm90/prepare/channel_solve.cuh"
#include "cuda/prefill/fused_sm90/producer/gates.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"
#include "cuda/ptx/opaque.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// GDN-2 writes w * v. Each warp takes its block's rows, and zeroes those past the chunk's end.
class WriteGates {
 public:
  __device__ __forceinline__ void load(const TokenView& w, const Chunk& chunk, const Lane& lane) {
    const auto* rows = static_cast<const Bf16*>(w.data) + chunk.offset(w, chunk.write_head) +
                       chunk.column + column(lane);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = min(row(round, lane), chunk.count - 1);
      gates_[round] = __ldg(reinterpret_cast<const uint4*>(rows + token * w.token_stride));
    }
  }

  __device__ __forceinline__ void apply(ChunkPanel& values, int count, const Lane& lane) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      uint4& entry = values.at<uint4>(row(round, lane), column(lane));
      const uint4 v = row(round, lane) < count ? entry : uint4{};
      const uint4 gate = gates_[round];
      entry = make_uint4(multiply_bf16(v.x, gate.x), multiply_bf16(v.y, gate.y),
                         multiply_bf16(v.z, gate.z), multiply_bf16(v.w, gate.w));
    }
  }

 private:
  static constexpr int kRounds = 4;

  __device__ __forceinline__ static int row(int round, const Lane& lane) {
    return lane.warp * kBlock + 4 * round + (lane.index >> 3);
  }
  __device__ __forceinline__ static int column(const Lane& lane) { return (lane.index & 7) * 8; }

  uint4 gates_[kRounds] = {};
};

__device__ __forceinline__ int first_channel() { return ptx::cluster_rank() * kPanelColumns; }

// As ChunkRows has it.
__device__ __forceinline__ const std::byte* first_row(const TokenView& view, int head,
                                                      const Chunk& chunk) {
  const int64_t offset = chunk.offset(view, head) + first_channel();
  return static_cast<const std::byte*>(view.data) +
         (offset << (view.dtype == DELTARULE_F32 ? 2 : 1));
}

// Fills in all but the chunk.
template <typename Shape>
__device__ __forceinline__ void describe(Upcoming& upcoming, const Problem& problem,
                                         const Lane& lane) {
  const Chunk chunk = upcoming.chunk;
  const int head = chunk.decay_head;
  const ChunkRows rows{
      first_row(problem.g, head, chunk), first_row(problem.k, chunk.key_head, chunk),
      first_row(problem.q, chunk.key_head, chunk),
      Shape::kChannelGates ? first_row(problem.beta, chunk.erase_head, chunk) : nullptr};
  if (lane.index == 0) {
    upcoming.rows = rows;
  }
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && chunk.count > 0 &&
      uniform(upcoming.gate_head != head)) {
    const FoldedGate gate(problem, head);
#pragma unroll 1
    for (int column = lane.index; column < kPanelColumns; column += 32) {
      upcoming.biases[column] = gate.folded_bias(problem, head, first_channel() + column);
    }
    if (lane.index == 0) {
      upcoming.gate = gate;
      upcoming.gate_head = head;
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void prefetch_chunk(const Arguments& arguments, const Chunk& chunk,
                                               const Lane& lane) {
  const Problem& problem = arguments.problem;
  if (chunk.count > 0 && ptx::elect_one()) {
    ptx::prefetch_box(arguments.maps.gates, chunk.box(chunk.decay_head, first_channel()));
    if (problem.g.dtype == DELTARULE_F32) {
      ptx::prefetch_box(arguments.maps.gates,
                        chunk.box(chunk.decay_head, first_channel() + kHalfColumns));
    }
    prefetch_tiles<Shape>(arguments.maps, chunk);
  }
  if constexpr (!Shape::kChannelGates) {
    prefetch_gate(problem.beta, chunk.erase_head, chunk, lane);
  }
  prefetch_state<Shape>(problem, chunk, lane);
}

// Tokens past the chunk's end get a beta of zero, and so write nothing. GDN-2's is in its erasers.
template <typename Shape>
__device__ __forceinline__ void note_betas(Upcoming& upcoming, const Problem& problem,
                                           const Lane& lane) {
  const Chunk& chunk = upcoming.chunk;
  reinterpret_cast<float2*>(upcoming.betas)[lane.index] =
      Shape::kChannelGates ? make_float2(2 * lane.index < chunk.count ? 1.0F : 0.0F,
                                         2 * lane.index + 1 < chunk.count ? 1.0F : 0.0F)
                           : read_betas(problem, chunk, lane);
}

// While the loads of the stage's turn number `phase` are on their way, each warp does a job for
// this turn or a later one.
template <typename Shape>
__device__ __forceinline__ void look_ahead(const Arguments& arguments, Notes<Shape>& notes,
                                           int owned, int phase, const Lane& lane) {
  const Problem& problem = arguments.problem;
  if (lane.warp == 1) {
    const int turn = phase + ChannelNotes::kAhead;
    Upcoming& upcoming = notes.decay.of_turn(turn);
    if (ptx::elect_one()) {
      notes.scheduler.advance(arguments, turn == 0 ? owned + 1 : Shape::kStages);
      if (turn <= ChannelNotes::kAhead) {
        upcoming.gate_head = -1;
      }
    }
    __syncwarp();
    copy_chunk(upcoming.chunk, notes.scheduler.chunk, lane);
  } else if (lane.warp == 0) {
    if (phase >= 0) {
      note_betas<Shape>(notes.decay.of_turn(phase), problem, lane);
    }
  } else if (phase + 1 >= 0) {
    Upcoming& next = notes.decay.of_turn(phase + 1);
    lane.warp == 2 ? prefetch_chunk<Shape>(arguments, next.chunk, lane)
                   : describe<Shape>(next, problem, lane);
  }
}

// Leaves the values as the state takes them.
template <typename Shape>
__device__ __forceinline__ void finish_values(const Arguments& arguments, const Stage<Shape>& stage,
                                              const Chunk& chunk, const WriteGates& write_gates,
                                              const Lane& lane) {
  if constexpr (Shape::kLayer) {
    stage.notes.loaded.wait(stage.phase);
    convolve_values<kBlock>(arguments, stage, lane.warp * kBlock, lane);
  } else if constexpr (Shape::kChannelGates) {
    stage.notes.values_loaded.wait(stage.phase);
    write_gates.apply(stage.tiles.values[0], chunk.count, lane);
  } else if (lane.warp == 0) {
    await_values(stage, lane);
  }
}

template <typename Shape>
__device__ __forceinline__ void prepare_channels(const Arguments& arguments,
                                                 Pipeline<Shape>& pipeline, const Lane& lane) {
  constexpr bool kNormalises = Shape::kLayer && !Shape::kSummarises;
  const Problem& problem = arguments.problem;
  const int owned = lane.group - Shape::kStateGroups;
  Notes<Shape>& notes = pipeline.notes[owned];
  // A special register would be read anew each time, behind the queue for shared memory.
  const Lane held{lane.group, lane.warp, __shfl_sync(kFullWarp, lane.index, lane.index)};
  const auto own = [&] { return Lane{held.group, held.warp, ptx::opaque(held.index)}; };
  uint32_t normalised = 0;  // of this stage's chunks
  for (int phase = -ChannelNotes::kAhead;; ++phase) {
    sync_group(lane);  // the last turn's jobs are done
    const Upcoming& upcoming = notes.decay.of_turn(max(phase, 0));
    const Chunk& chunk = upcoming.chunk;
    const BlockPlace place{own(), phase < 0 ? -1 : uniform(chunk.count) - 1};
    const bool has_tokens = lane.warp * kBlock <= place.last;
    Arrivals<Shape> arrivals;
    if (has_tokens) {
      arrivals.gates.load(problem.g, upcoming.rows, 0, place);
      arrivals.operands.load(problem, upcoming.rows, 0, place);
    }
    look_ahead(arguments, notes, owned, phase, own());
    if (phase < 0) {
      continue;
    }

    const auto turn = static_cast<uint32_t>(phase);
    const Stage<Shape> stage{pipeline.tiles[owned], pipeline.solutions[0], notes, turn,
                             turn * Shape::kStages + owned};
    const auto take_stage = [&] {
      notes.consumed.wait(phase - 1);  // which a new barrier has passed
      if (!Shape::kLayer && !Shape::kSummarises && lane.warp == 0) {
        ptx::fence_async_proxy();  // for the state warpgroup's output
        store_output(arguments, stage, own());
      }
    };
    PanelSums sums;
    WriteGates write_gates;
    if (has_tokens) {
      fold_block(sums, arrivals, problem, upcoming, {own(), place.last},
                 stage.tiles.slabs[lane.warp][ptx::cluster_rank()], take_stage);
      share_block(sums, stage, own());
      if constexpr (Shape::kChannelGates && !Shape::kLayer) {  // they come during the solve
        write_gates.load(problem.w, chunk, own());
      }
    } else {
      take_stage();
    }
    __syncwarp();
    if (ptx::elect_one()) {
      notes.exchanged.arrive();
    }

    LeavingOutputs<kNormalises> outputs(arguments, stage, own());
    if (lane.warp == 0) {
      if constexpr (Shape::kLayer) {
        ptx::fence_async_proxy();
      }
      copy_chunk(notes.chunk, chunk, own());
      notes.loaded.arrive();
      load_values(arguments, stage, chunk);
    }
    if (lane.warp * kBlock < uniform(chunk.count)) {  // anew, to spare a register
      notes.exchanged.wait(phase);
      publish_scales(sums.squares, upcoming, problem, stage, own());
      if (uniform(!solve_block(sums.grams, stage, own()))) {
        notes.loaded.wait(phase);
        stage.request_token_loop();
      }
    }
    outputs.store(stage, normalised, own());
    if (uniform(chunk.has(Chunk::kNoMore))) {
      return;
    }
    finish_values(arguments, stage, chunk, write_gates, own());
    stage.hand_over();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
