// The preparing role for per-channel gates. Each warpgroup owns one stage, and each of its warps
// one block of that stage's chunk. Its rows come through registers, so it starts before the stage
// is free.
#pragma once

#include "cuda/prefill/fused_sm90/layer/normalise_channel.cuh"
#include "cuda/prefill/fused_sm90/prepare/channel_solve.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// GDN-2 writes w * v. Each warp takes its block's rows, and zeroes those past the chunk's end.
class WriteGates {
 public:
  __device__ __forceinline__ void load(const Problem& problem, const Chunk& chunk,
                                       const Lane& lane) {
    const TokenView& w = problem.w;
    // The padding's values are zeros, so any gates do for them.
    const auto* rows = static_cast<const Bf16*>(w.data) + chunk.offset(w, chunk.write_head) +
                       min(chunk.column + column(lane), problem.value_dim - 8);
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
                                                      const Chunk& chunk,
                                                      int channel = first_channel()) {
  const int64_t offset = chunk.offset(view, head) + channel;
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
      first_row(problem.beta, chunk.erase_head, chunk, Shape::kChannelGates ? first_channel() : 0)};
  if (lane.index == 0) {
    upcoming.rows = rows;
  }
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && chunk.count > 0 &&
      uniform(upcoming.gate_head != head)) {
    const FoldedGate gate = FoldedGate::of_head(problem, head);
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

// Each part of a chunk starts for L2 only about a chunk's time before it is read. A whole turn's
// worth from every block would push each other out.
template <typename Shape>
__device__ __forceinline__ void prefetch_rows(const Arguments& arguments, const Chunk& chunk) {
  const TensorMaps& maps = arguments.maps;
  if (chunk.count > 0 && ptx::elect_one()) {
    ptx::prefetch_box(maps.gates, chunk.box(chunk.decay_head, first_channel()));
    if (arguments.problem.g.dtype == DELTARULE_F32) {
      ptx::prefetch_box(maps.gates, chunk.box(chunk.decay_head, first_channel() + kSlabColumns));
    }
    ptx::prefetch_box(maps.k, chunk.box(chunk.key_head, first_channel()));
    if (!is_silent<Shape>(chunk)) {
      ptx::prefetch_box(maps.q, chunk.box(chunk.key_head, first_channel()));
    }
    if constexpr (Shape::kChannelGates) {
      ptx::prefetch_box(maps.erase, chunk.box(chunk.erase_head, first_channel()));
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void prefetch_values(const Arguments& arguments, const Chunk& chunk) {
  if (chunk.count > 0 && ptx::elect_one()) {
    ptx::prefetch_box(arguments.maps.v, chunk.box(chunk.head, chunk.column));
    if constexpr (Shape::kChannelGates) {
      ptx::prefetch_box(arguments.maps.write, chunk.box(chunk.write_head, chunk.column));
    }
  }
}

// While the loads of the stage's turn number `phase` are on their way, three warps each do a job
// for this turn or a later one. The first has the values to move.
template <typename Shape>
__device__ __forceinline__ void look_ahead(const Arguments& arguments, Notes<Shape>& notes,
                                           int owned, int phase, const Lane& lane) {
  const Problem& problem = arguments.problem;
  if (lane.warp == 1) {
    const int turn = phase + ChannelNotes::kAhead;
    Upcoming& upcoming = notes.decay.of_turn(turn);
    if (ptx::elect_one()) {
      notes.scheduler.advance(arguments, turn == 0 ? owned + 1 : Shape::kStages);
      if (turn < ChannelNotes::kKept) {
        upcoming.gate_head = -1;
      }
    }
    __syncwarp();
    copy_chunk(upcoming.chunk, notes.scheduler.chunk, lane);
  } else if (lane.warp == 2 && phase >= 0) {
    prefetch_values<Shape>(arguments, notes.decay.of_turn(phase).chunk);
  } else if (lane.warp == 3 && phase + 1 >= 0) {
    describe<Shape>(notes.decay.of_turn(phase + 1), problem, lane);
  }
}

// Once the state is done with it. This also shows every warp what the others have looked ahead to.
template <typename Shape>
__device__ __forceinline__ void take_stage(const Arguments& arguments, const Stage<Shape>& stage,
                                           const Lane& lane) {
  stage.notes.consumed.wait(stage.phase - 1);  // which a new barrier has passed
  sync_group(lane);
  if (lane.warp == 2) {
    prefetch_state<Shape>(arguments, stage.notes.decay.of_turn(stage.phase).chunk);
    prefetch_rows<Shape>(arguments, stage.notes.decay.of_turn(stage.phase + 1).chunk);
  }
  if (!Shape::kLayer && !Shape::kSummarises && lane.warp == 0) {
    ptx::fence_async_proxy();  // for the state warpgroup's output
    store_output(arguments, stage, lane);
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
  // GDN-2's layer has no registers for what the compiler keeps of a held lane.
  const Lane held = lane.held();
  const auto own = [&] {
    return kNormalises && Shape::kChannelGates ? lane.afresh() : held.again();
  };
  uint32_t normalised = 0;  // of this stage's chunks
  const auto place_in = [&](const Chunk& chunk) {
    return BlockPlace{own(), uniform(chunk.count) - 1};
  };
  RawGates gates = {};
  const auto load_gates = [&](int turn) {
    const Upcoming& upcoming = notes.decay.of_turn(turn);
    gates = {};  // or the last turn's would hold their registers
    if (const BlockPlace place = place_in(upcoming.chunk); place.has_tokens()) {
      gates.load(problem.g, upcoming.rows, place);
    }
  };
  for (int phase = -ChannelNotes::kAhead;; ++phase) {
    if (phase <= 0) {
      sync_group(lane);  // later, taking the stage does this
    }
    if (phase == 0) {
      load_gates(phase);
    }
    const Upcoming& upcoming = notes.decay.of_turn(max(phase, 0));
    const Chunk& chunk = upcoming.chunk;
    const BlockPlace place = phase < 0 ? BlockPlace{own(), -1} : place_in(chunk);
    const bool silent =
        Shape::kSummarises || (place.has_tokens() && uniform(is_silent<Shape>(chunk)));
    RawOperands<Shape> operands;
    if (place.has_tokens()) {
      operands.load(problem, upcoming.rows, silent, place);
    }
    look_ahead(arguments, notes, owned, phase, own());
    if (phase < 0) {
      continue;
    }

    const auto turn = static_cast<uint32_t>(phase);
    const Stage<Shape> stage{pipeline.tiles[owned], pipeline.solutions[0], notes, turn,
                             turn * Shape::kStages + owned};
    const auto take = [&] { take_stage(arguments, stage, own()); };
    PanelSums sums;
    WriteGates write_gates;
    if (place.has_tokens()) {
      const BlockPlace here{own(), place.last};
      Slab* slabs = own_slabs(stage, lane);
      silent ? fold_block<Shape, false>(sums, gates, operands.slabs, problem, upcoming, here, slabs,
                                        take)
             : fold_block<Shape, true>(sums, gates, operands.slabs, problem, upcoming, here, slabs,
                                       take);
      share_block(sums, silent, stage, own());
      if constexpr (Shape::kChannelGates && !Shape::kLayer) {  // they come during the solve
        write_gates.load(problem, chunk, own());
      }
    } else {
      take();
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
    if (const BlockPlace again = place_in(chunk); again.has_tokens()) {  // to spare a register
      const float beta = operands.own_beta(problem, again);
      notes.exchanged.wait(phase);
      const float erasure = publish_scales(sums.squares, beta, arguments, stage, own());
      if (uniform(!solve_block(sums.grams, erasure, stage, own()))) {
        notes.loaded.wait(phase);
        stage.request_token_loop();
      }
    }
    outputs.store(stage, normalised, own());
    if (uniform(chunk.has(Chunk::kNoMore))) {
      return;
    }
    load_gates(phase + 1);
    finish_values(arguments, stage, chunk, write_gates, own());
    notes.prepared.arrive();  // wgmma reads only the slabs, and those are fenced
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
