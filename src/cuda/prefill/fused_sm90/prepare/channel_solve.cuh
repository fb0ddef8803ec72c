// From a folded block to its T and P, by one warp in each half of the head. They send each other
// their panels, and their parts of the norms and the Gram matrices. Both add the same two parts, so
// they solve the same system. A stage is consumed only when both are done with it, so a sender
// needs no other permission.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_fold.cuh"
#include "cuda/prefill/fused_sm90/prepare/solve.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
__device__ __forceinline__ Slab* own_slabs(const Stage<Shape>& stage, const Lane& lane) {
  return stage.tiles.blocks[lane.warp].slabs + kOwnSlabs * ptx::cluster_rank();
}

template <typename Shape>
__device__ __forceinline__ void share_block(const PanelSums& sums, bool silent,
                                            const Stage<Shape>& stage, const Lane& lane) {
  Notes<Shape>& notes = stage.notes;
  BlockSolution& parts = stage.tiles.blocks[lane.warp].solution;
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const auto& part = sums.grams[corner];
    other_block().store(ptx::shared_address(&parts.grams[corner][lane.index]),
                        make_float4(part[0], part[1], part[2], part[3]), notes.exchanged);
  }
  if (Shape::kMayNormalise && owns_token(lane)) {
    other_block().store(ptx::shared_address(notes.decay.other_squares + own_token(lane)),
                        sums.squares, notes.exchanged);
  }

  ptx::fence_async_proxy();
  __syncwarp();
  if (ptx::elect_one()) {
    const uint32_t first = silent ? offsetof(Slab, erasers) : 0;
    const uint32_t bytes = offsetof(Slab, decay) + sizeof(Slab::decay) - first;
#pragma unroll
    for (int slab = 0; slab < kOwnSlabs; ++slab) {
      other_block().copy(ptx::shared_address(own_slabs(stage, lane) + slab) + first, bytes,
                         notes.prepared);
    }
    notes.prepared.expect_bytes(kOwnSlabs * bytes);
    notes.exchanged.expect_bytes(sizeof(parts) +
                                 (Shape::kMayNormalise ? kBlock * sizeof(sums.squares) : 0));
  }
}

// With r the reciprocal of a key's norm, the state finds r U, which suits the keys as they came.
// V's factor is then beta r, and that of K S and of A's rows beta r^2. Returns the latter, for this
// thread's own token.
template <typename Shape>
__device__ __forceinline__ float publish_scales(float2 squares, float beta,
                                                const Arguments& arguments,
                                                const Stage<Shape>& stage, const Lane& lane) {
  const bool normalises = Shape::kMayNormalise && arguments.problem.l2_norm;
  const int token = own_token(lane);
  const float2 other = stage.notes.decay.other_squares[token];
  const float key_scale = normalises ? inverse_norm(squares.x + other.x) : 1.0F;
  const float query_scale = normalises ? inverse_norm(squares.y + other.y) : 1.0F;
  const float written = beta * key_scale;
  // Only the upper half of R goes straight into a TF32 product.
  const float gain = (lane.index & 1) == 0 ? kTruncationGain : 1.0F;
  TokenScales& scales = stage.notes.scales;
  (owns_token(lane) ? scales.key_scale : scales.query_scale)[token] =
      owns_token(lane) ? written * key_scale * gain : query_scale * arguments.scale;
  if (owns_token(lane)) {
    stage.notes.decay.value_scale[token] = written * gain;
  }
  return written * key_scale;
}

// Returns false if T is NaN or very large, as it can be when keys are far from unit length.
template <typename Shape>
__device__ __forceinline__ bool solve_block(const float (&grams)[kCorners][4], float erasure,
                                            const Stage<Shape>& stage, const Lane& lane) {
  constexpr float kLargestSum = 0x1p16F;
  BlockSolution& solution = stage.tiles.blocks[lane.warp].solution;
  const RowPair erasures(-erasure);
  float4 others[kCorners];
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    others[corner] = solution.grams[corner][lane.index];
  }
  __syncwarp();  // -A and P take their place
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    const auto& own = grams[corner];
    const float4& other = others[corner];
    const float factor = erasures.rows[corner == kUpper ? 0 : 1];
    solution.solved.update[corner][lane.index] = {(own[0] + other.x) * factor,
                                                  (own[1] + other.y) * factor};
    const auto causal = [&](float entry, int next) {
      return corner == kBetween || lane.column() + next <= lane.row() ? entry : 0.0F;
    };
    solution.solved.readout[corner][lane.index] = {causal(own[2] + other.z, 0),
                                                   causal(own[3] + other.w, 1)};
  }

  auto& system = reinterpret_cast<DiagonalBlock&>(solution.solved.update);
  alignas(16) float row[8];
  substitute(row, system, lane);
  float sum = 0.0F;
#pragma unroll
  for (float& entry : row) {
    sum += fabsf(entry);
    entry = rounding_to_tf32(entry);
  }
  __syncwarp();
  if (const int quarter = lane.index >> 3; quarter != 2) {
    auto* place = reinterpret_cast<float4*>(system.corners[min(quarter, kLower)][lane.index & 7]);
    place[0] = reinterpret_cast<const float4*>(row)[0];
    place[1] = reinterpret_cast<const float4*>(row)[1];
  }
  return sum < kLargestSum;
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
