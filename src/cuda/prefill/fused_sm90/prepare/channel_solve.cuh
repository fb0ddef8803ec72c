// From a folded block to its T and P, by one warp in each half of the head. They send each other
// their panels, and their parts of the norms and the Gram matrices. Both add the same two parts, so
// they solve the same system. A stage is consumed only when both are done with it, so a sender
// needs no other permission.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_fold.cuh"
#include "cuda/prefill/fused_sm90/prepare/solve.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The first two threads of a quad have a token of their own.
__device__ __forceinline__ bool owns_token(const Lane& lane) { return lane.index % 4 < 2; }

template <typename Shape>
__device__ __forceinline__ void share_block(const PanelSums& sums, const Stage<Shape>& stage,
                                            const Lane& lane) {
  Notes<Shape>& notes = stage.notes;
  BlockSolution& parts = stage.tiles.solutions[lane.warp];
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const auto& part = sums.grams[corner];
    other_block().store(ptx::shared_address(&parts.corners[corner][lane.index]),
                        make_float4(part[0], part[1], part[2], part[3]), notes.exchanged);
  }
  if (owns_token(lane)) {
    other_block().store(ptx::shared_address(notes.decay.other_squares + own_token(lane)),
                        sums.squares, notes.exchanged);
  }

  Slab& slab = stage.tiles.slabs[lane.warp][ptx::cluster_rank()];
  ptx::fence_async_proxy();
  __syncwarp();
  if (ptx::elect_one()) {
    constexpr uint32_t kFirst = Shape::kSummarises ? offsetof(Slab, erasers) : 0;
    constexpr uint32_t kBytes = offsetof(Slab, decay) + sizeof(Slab::decay) - kFirst;
    other_block().copy(ptx::shared_address(&slab) + kFirst, kBytes, notes.prepared);
    notes.prepared.expect_bytes(kBytes);
    notes.exchanged.expect_bytes(sizeof(parts) + kBlock * sizeof(sums.squares));
  }
}

template <typename Shape>
__device__ __forceinline__ void publish_scales(float2 squares, const Upcoming& upcoming,
                                               const Problem& problem, const Stage<Shape>& stage,
                                               const Lane& lane) {
  const int token = own_token(lane);
  const float2 other = stage.notes.decay.other_squares[token];
  const float key = squares.x + other.x;
  const float key_scale = problem.l2_norm ? inverse_norm(key) : 1.0F + key;
  const float query_scale =
      static_cast<float>(problem.scale) * l2_factor(problem, squares.y + other.y);
  TokenScales& scales = stage.notes.scales;
  if (owns_token(lane)) {
    scales.beta[token] = upcoming.betas[token] * kTruncationGain;
  }
  (owns_token(lane) ? scales.key_scale : scales.query_scale)[token] =
      owns_token(lane) ? key_scale : query_scale;
  __syncwarp();
}

// P is without the keys' norms, which the state puts into U. Returns false if T grows past fp16, as
// it can when keys are far from unit length.
template <typename Shape>
__device__ __forceinline__ bool solve_block(const float (&grams)[kCorners][4],
                                            const Stage<Shape>& stage, const Lane& lane) {
  constexpr float kGains = kTruncationGain * kTruncationGain;  // for P, and for U
  TokenScales& scales = stage.notes.scales;
  BlockSolution& solution = stage.tiles.solutions[lane.warp];
  const RowPair beta(scales.beta, lane);
  const RowPair key_scale(scales.key_scale, lane);
  const RowPair query_scale(scales.query_scale, lane);
  const float4 column_scales = scales.key_scale.of_block(lane.warp, lane);

  CornerEntries entries[kCorners];
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const CornerEntries other = solution.corners[corner][lane.index];
    const auto& own = grams[corner];
    const int row = corner == kUpper ? 0 : 1;
    const int column = corner == kLower ? 4 : 0;
    const float erased = beta.rows[row] * key_scale.rows[row] * (-1.0F / kTruncationGain);
    entries[corner].update = {
        (own[0] + other.update.x) * erased * of_element(column_scales, column),
        (own[1] + other.update.y) * erased * of_element(column_scales, column + 1)};
    const auto causal = [&](float entry, int next) {
      return corner == kBetween || lane.column() + next <= lane.row()
                 ? entry * (query_scale.rows[row] * kGains)
                 : 0.0F;
    };
    entries[corner].readout = {causal(own[2] + other.readout.x, 0),
                               causal(own[3] + other.readout.y, 1)};
  }

  static_assert(sizeof(DiagonalBlock) <= sizeof(solution));
  auto& system = reinterpret_cast<DiagonalBlock&>(solution);
  __syncwarp();  // the system takes the parts' place, and then gives it up to the solution
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    reinterpret_cast<float2*>(system.corners[corner])[lane.index] = entries[corner].update;  // -A
  }
  invert_corners(system, lane);
  const LeftFragment<Half> inverse = join_corners(system.inverse, lane);
  __syncwarp();
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    entries[corner].update = unpack<Half>(inverse[corner == kLower ? 3 : corner]);
    solution.corners[corner][lane.index] = entries[corner];
  }
  FiniteWatch watch;
  watch.see(inverse);
  return !watch.tripped();
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
