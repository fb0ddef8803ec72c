// The part of the work that needs no state: a warp turns one chunk of one head into its record.
// Where that would leave the chip idle, a block is one team of warps, which share out the keys.
#pragma once

#include <algorithm>

#include "cuda/ops/gate_range.cuh"
#include "cuda/prefill/two_pass/prepare/channel_gram.cuh"
#include "cuda/prefill/two_pass/prepare/record.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// The scalar gates of a lane's token. A token past the chunk's end neither decays nor writes.
template <bool kPerChannel>
class TokenGates {
 public:
  __device__ __forceinline__ TokenGates(const Problem& problem, const ChunkHead& chunk)
      : present_(lane_index() < chunk.rows.length),
        has_decay_(!kPerChannel && present_ && problem.g.present()),
        has_beta_(present_ && problem.beta.present() && !problem.beta.per_channel) {
    const auto load = [&chunk](const TokenView& view) {
      return load_element(chunk.of(view, 1).row(lane_index()), view.dtype, 0);
    };
    decay_ = has_decay_ ? load(problem.g) : 0.0F;
    beta_ = has_beta_ ? load(problem.beta) : 0.0F;
  }

  [[nodiscard]] __device__ __forceinline__ float log2_decay(const Problem& problem,
                                                            int head) const {
    if (!has_decay_) {
      return 0.0F;
    }
    return kLog2E * channel_log_decay(problem, decay_, problem.g.head_of(head), 0);
  }

  [[nodiscard]] __device__ __forceinline__ float beta(const Problem& problem) const {
    return has_beta_ ? erase_gate(problem, beta_) : static_cast<float>(present_);
  }

 private:
  bool present_;
  bool has_decay_;
  bool has_beta_;
  float decay_;
  float beta_;
};

__device__ __forceinline__ ChunkRows find_chunk(const Problem& problem, const Workspace& workspace,
                                                int32_t chunk) {
  if (workspace.chunk_table != nullptr) {
    return workspace.chunk_table[chunk];
  }
  const auto tokens = static_cast<int32_t>(problem.tokens);
  const int32_t per_sequence = ceil_div(tokens, kChunk);
  const int32_t first_row = chunk % per_sequence * kChunk;
  return {chunk / per_sequence, first_row, min(kChunk, tokens - first_row)};
}

// A warp takes `siblings` value heads of one q/k head, `step` apart.
struct SiblingHeads {
  int first;
  int step;

  __device__ __forceinline__ SiblingHeads(const TokenView& keys, int siblings, int family)
      : step(keys.head_divisor > 1 ? 1 : keys.heads) {
    first = family / step * siblings * step + family % step;
  }
};

// The first value head of each q/k head writes the planes for all of them.
__device__ __forceinline__ bool is_first_sibling(const Problem& problem, int head) {
  return head == problem.k.head_of(head) * problem.k.head_divisor;
}

__device__ __forceinline__ void write_planes(const Problem& problem, const Workspace& workspace,
                                             const ChunkHead& chunk, const Gram& gram) {
  if (!is_first_sibling(problem, chunk.head)) {
    return;
  }
  __syncwarp();
#pragma unroll 1
  for (int operand = 0; operand < 2; ++operand) {
    const bool keys = operand == 0;
    split_rows(chunk.of(keys ? problem.k : problem.q, problem.key_dim),
               chunk.of(keys ? workspace.erasing_keys : workspace.queries, 0),
               workspace.scan.keys(), chunk.rows.length,
               keys ? gram.key_squares : gram.query_squares);
  }
}

// Sums a team's Grams into those of its first `takers` warps. Returns whether any lane voted.
__device__ __forceinline__ bool pool_grams(int team, int takers, int scratch_bytes, bool vote) {
  const auto piece_of = [scratch_bytes](int warp, int piece) -> float4& {
    return reinterpret_cast<float4*>(ptx::dynamic_shared() + warp * scratch_bytes)[piece];
  };
  __syncthreads();  // every part is stored
#pragma unroll 2
  for (int piece = thread_index(); piece < sizeof(Gram) / sizeof(float4); piece += 32 * team) {
    float4 sum = piece_of(0, piece);
#pragma unroll
    for (int warp = 1; warp < kPrepareWarps; ++warp) {
      const float4 part = warp < team ? piece_of(warp, piece) : float4{};
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
#pragma unroll
    for (int warp = 0; warp < kPrepareWarps; ++warp) {
      if (warp < takers) {
        piece_of(warp, piece) = sum;
      }
    }
  }
  return __syncthreads_or(vote) != 0;
}

template <typename Element, bool kPerChannel>
__global__ __launch_bounds__(
    32 * kPrepareWarps,
    resident_prepare_warps(kPerChannel) /
        kPrepareWarps) void prepare_chunks(const __grid_constant__ Problem problem,
                                           const __grid_constant__ Workspace workspace,
                                           int scratch_bytes, int second_slabs) {
  ptx::wait_for_prior_grid();
  const int siblings = kPerChannel ? 1 : workspace.siblings;
  const int families = problem.value_heads / siblings;
  const int team = workspace.team;
  const auto task =
      static_cast<int32_t>(team > 1 ? blockIdx.x : blockIdx.x * kPrepareWarps + warp_index());
  const int32_t index = task / families;
  if (index >= workspace.chunks) {
    return;
  }
  const SiblingHeads heads(problem.k, siblings, task % families);
  ChunkHead chunk = {find_chunk(problem, workspace, index), heads.first};
  if (chunk.rows.length == 0) {
    return;
  }
  std::byte* scratch = ptx::dynamic_shared() + warp_index() * scratch_bytes;
  const bool splits = kIsFloat<Element> && workspace.slabs != nullptr &&
                      (kPerChannel || is_first_sibling(problem, heads.first));
  SplitSlab* split = splits ? workspace.split_slabs(index, heads.first, kQueries) : nullptr;

#pragma unroll 1
  for (int sibling = place_in_team(team);; sibling += team) {
    chunk.head = heads.first + min(sibling, siblings - 1) * heads.step;
    auto& record = *reinterpret_cast<ChunkRecord*>(
        workspace.records +
        int64_t{index * problem.value_heads + chunk.head} * workspace.scan.record_bytes());
    auto* chunk_decays = reinterpret_cast<float*>(&record + 1);
    const TokenGates<kPerChannel> gates(problem, chunk);
    float largest_gate = 0;
    int written_decays = 0;
    if constexpr (kPerChannel) {
      largest_gate = form_channel_gram<Element>(problem, workspace, chunk, scratch, second_slabs,
                                                chunk_decays, split);
      written_decays = ceil_div(problem.key_dim, kSlabKeys) * kSlabKeys;
    } else if (sibling < team) {
      form_scalar_gram<Element>(problem, chunk, team, scratch, split);
    }
    bool channel_grows = largest_gate > kLargestChunkedGate;
    if (team > 1) {
      channel_grows = pool_grams(team, siblings, scratch_bytes, channel_grows);
      if (sibling >= siblings) {
        return;
      }
    }
    if (!kPerChannel && kIsFloat<Element> && sibling == 0 && workspace.scan.splits_rows) {
      write_planes(problem, workspace, chunk, *reinterpret_cast<Gram*>(scratch));
    }
    const float log2_decay = gates.log2_decay(problem, chunk.head);
    const int grows =
        __any_sync(kFullWarp, channel_grows || log2_decay > kLog2E * kLargestChunkedGate);
    if (lane_index() == 0) {
      reinterpret_cast<int4&>(record.grows) = {grows, 0, 0, 0};  // the padding is copied too
    }
    __syncwarp();
    const float chunk_decay =
        write_record<Element>(problem, workspace.scan, log2_decay, gates.beta(problem),
                              *reinterpret_cast<RecordScratch*>(scratch), record);
#pragma unroll 1
    for (int key = written_decays + lane_index(); key < workspace.scan.keys(); key += 32) {
      chunk_decays[key] = chunk_decay;
    }
    if (kPerChannel || sibling + team >= siblings) {
      return;
    }
  }
}

template <typename Element>
Status launch_prepare(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  const bool per_channel = problem.variant != Variant::kScalar;
  const int slabs = per_channel ? Slabs<Element>::bytes(problem) : kScalarSlabsBytes;
  // Registers let a multiprocessor hold two blocks, and a second set of slabs must not cost one.
  const int second_slabs =
      per_channel && 2 * kPrepareWarps * 2 * slabs < queue.chip.shared_bytes ? slabs : 0;
  const int scratch_bytes = std::max<int>(
      sizeof(RecordScratch), slabs + second_slabs + (per_channel ? sizeof(ChunkPlaces) : 0));
  const auto tasks =
      static_cast<unsigned>(workspace.chunks * (problem.value_heads / workspace.siblings));
  const int warps = workspace.team > 1 ? workspace.team : kPrepareWarps;
  const Grid grid = {.blocks = ceil_div<unsigned>(tasks, warps / workspace.team),
                     .threads = static_cast<unsigned>(32 * warps),
                     .shared_bytes = static_cast<size_t>(warps * scratch_bytes),
                     .overlaps_prior = true};
  return gpu::launch(per_channel ? prepare_chunks<Element, true> : prepare_chunks<Element, false>,
                     grid, queue, problem, workspace, scratch_bytes, second_slabs);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
