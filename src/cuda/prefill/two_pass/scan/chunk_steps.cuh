// The small steps between a strip's two large products:
//
//     R = w V - erase K S    U = T R
//     O = read Q S + P U     S = decay S + K^T (carry U)
#pragma once

#include "cuda/prefill/two_pass/scan/token_sums.cuh"
#include "cuda/prefill/two_pass/token_rows.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

template <bool kSplit>
__device__ __forceinline__ RightOperand<kSplit> operand_of(const Triangle& matrix, int block) {
  const float2 pair = *reinterpret_cast<const float2*>(matrix.blocks[block] + 2 * lane_index());
  return {pair.x, pair.y};
}

// sums += matrix tiles. 16-bit inputs use TF32 here: with bf16, similar keys cancel its rounding
// into the result, and fp16 lacks the range.
template <bool kSplit, typename Matrix>
__device__ __forceinline__ void multiply_triangle(const Matrix& matrix, const TokenSums& tiles,
                                                  TokenSums& sums) {
#pragma unroll
  for (int column = 0; column < kTokenTiles; ++column) {
    const LeftOperand<kSplit> operand(tiles.half_block(column));
#pragma unroll
    for (int row = column; row < kTokenTiles; ++row) {
      multiply_add(sums.half_block(row), operand,
                   operand_of<kSplit>(matrix, row * (row + 1) / 2 + column));
    }
  }
}

// Calls visit(pair in memory, column 2 g, column 2 g + 1) for each of this lane's tokens.
template <typename Element, typename Layout, typename Visit>
__device__ __forceinline__ void visit_strip(const Layout& tile, int first_column, TokenSums& tiles,
                                            Visit visit) {
  const int byte = (first_column + 2 * quad_index()) * static_cast<int>(sizeof(Element));
#pragma unroll
  for (int index = 0; index < 2 * kTokenTiles; ++index) {
    visit(tile.from_row(index / 2 * 8)
              .template at<PairIn<Element>>(index % 2 + 2 * quad_lane(), byte),
          tiles.half_block(index / 2)[index % 2], tiles.half_block(index / 2)[2 + index % 2]);
  }
}

// The type is chosen pair by pair, which compiles to predicates. A branch would cost 3% of the
// scan.
template <typename Element, typename Layout>
__device__ __forceinline__ void load_strip(const Layout& tile, const TokenView& view,
                                           int first_column, TokenSums& values) {
  visit_strip<Element>(tile, first_column, values, [&](auto stored, float& first, float& second) {
    float2 pair;
    with_stored_type<Element>(view,
                              [&]<typename Stored>(Stored) { pair = widen_pair<Stored>(stored); });
    first = pair.x;
    second = pair.y;
  });
}

// w V
template <typename Element, typename Stage>
__device__ __forceinline__ void load_written_values(const Problem& problem, const Stage& stage,
                                                    int first_column, TokenSums& values) {
  load_strip<Element>(stage.values(), problem.v, first_column, values);
  if (problem.w.present()) {
    TokenSums gates;
    if (kIsFloat<Element> || problem.w.dtype == DELTARULE_F32) {
      load_strip<float>(stage.write_gates(), problem.w, first_column, gates);
    } else {
      load_strip<Element>(stage.write_gates(), problem.w, first_column, gates);
    }
#pragma unroll
    for (int index = 0; index < TokenSums::kEntries; ++index) {
      values[index] *= gates[index];
    }
  }
}

// Turns w V into R = w V - erase K S.
__device__ __forceinline__ void subtract_stored(const ChunkRecord& record, const TokenSums& stored,
                                                TokenSums& values) {
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const float2 erase =
        *reinterpret_cast<const float2*>(&record.erase[8 * tile + 2 * quad_lane()]);
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      values[4 * tile + element] -=
          (element % 2 == 0 ? erase.x : erase.y) * stored[4 * tile + element];
    }
  }
}

// U = T R
template <typename Element>
__device__ __forceinline__ TokenSums solve_updates(const ChunkRecord& record,
                                                   const TokenSums& residuals) {
  TokenSums updates = {};
  multiply_triangle<kIsFloat<Element>>(record.solve, residuals, updates);
  return updates;
}

// Whether an entry of this lane may reach `limit` within the chunk. Decays are at most 1, so an
// entry stays under its start plus every |k| |u|.
template <int kKeys>
__device__ __forceinline__ bool may_reach(float limit, const Accumulator<kKeys>& state,
                                          const ChunkRecord& record, const TokenSums& updates) {
  constexpr float kRoundingMargin = 0.9F;
  float added[2] = {};
#pragma unroll
  for (int index = 0; index < TokenSums::kEntries; ++index) {
    added[index % 4 / 2] +=
        fabsf(updates[index]) * record.reach[index / 4 * 8 + 2 * quad_lane() + index % 2];
  }
  const float2 bound = {largest_magnitude(state, 0) + quad_sum(added[0]),
                        largest_magnitude(state, 1) + quad_sum(added[1])};
  return !(bound.x < kRoundingMargin * limit) || !(bound.y < kRoundingMargin * limit);  // or NaN
}

// O = read Q S + P U, into V's place in the stage. `outputs` comes as Q S.
template <typename Element, typename Stage>
__device__ __forceinline__ void write_outputs(const Problem& problem, const Stage& stage,
                                              int first_column, const TokenSums& updates,
                                              TokenSums& outputs) {
  outputs = scale_columns(outputs, stage.record().read);
  multiply_triangle<kIsFloat<Element>>(stage.record().attention, updates, outputs);
  visit_strip<Element>(stage.values(), first_column, outputs,
                       [&](auto& stored, float first, float second) {
                         PairIn<Element> pair;
                         with_stored_type<Element>(problem.out, [&]<typename Stored>(Stored) {
                           pair = narrow_pair<Stored>(first, second);
                         });
                         stored = pair;
                       });
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
