// The gradients for scalar gates. Every decay and norm folds into row scales and into the two
// 64x64 matrices, so q and k enter the tensor cores as they are.
//
// A gate's gradient is a running sum in which each pair of tokens enters twice, with opposite
// signs. Both entries come from the same rounded matrix, so they cancel to fp32's precision.
#include "cuda/backward/sm80/gradients.cuh"

namespace deltarule::detail::gpu::backward::sm80 {
namespace {

// For each token, dot products with its own q or k.
struct RowDots {
  float running;  // the gradient of the running log decay
  float leaving;  // k . what its gradient owes to later chunks
};

template <int kPlanes>
class ScalarPolicy {
 public:
  using Size = Sizes<kPlanes, false>;

  __device__ __forceinline__ ScalarPolicy(const Work& work, const Position& at)
      : work_(work), at_(at), memory_(*reinterpret_cast<Memory*>(ptx::dynamic_shared())) {}

  __device__ __forceinline__ void start_loads() {}

  __device__ __forceinline__ void start_copies() const {
    const Plan& plan = work_.plan;
    fetch_bytes(&memory_.shared.gates, plan.gates + record(), sizeof(TokenGates), whole_block());
    if (at_.sibling == 0) {
      const int first = at_.span * Size::kSpan;
      const ChunkHead& place = at_.place;
      RowWindow<kPlanes>::of(plan.query, place.chunk, place.head, first)
          .fetch(queries(), whole_block());
      RowWindow<kPlanes>::of(plan.key, place.chunk, place.head, first).fetch(keys(), whole_block());
    }
  }

  __device__ __forceinline__ void finish_head(Products<Size>& sums) {
    share_sums(at_, sums, memory_.shared);
    share_matrices(sums);
    RowDots dots[2] = {};
    scale_rows(sums, dots);
    __syncthreads();  // dP and dA are stored
    add_own_chunk(sums);
    add_to_totals(sums, dots);
    __syncthreads();  // the rows' dot products are stored
    if (at_.warp == 0) {
      write_gates();
    }
  }

  // Each warp writes over its own part of q and k, and stores that in whole pieces.
  __device__ __forceinline__ void finish_span() {
#pragma unroll
    for (int block = 0; block < Size::kWarpBlocks; ++block) {
      const auto query_place = queries().block(at_.row, column_of(block));
      const auto key_place = keys().block(at_.row, column_of(block));
      const Block query = widen(left(query_place));
      const Block key = widen(left(key_place));
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const float own = memory_.own_attention[token_of(element)];
        d_query_[block][element] += own * key[element];
        d_key_[block][element] += own * query[element];
      }
      query_place.place.store(narrow<kPlanes>(d_query_[block]));
      key_place.place.store(narrow<kPlanes>(d_key_[block]));
    }
    if (work_.problem.l2_norm && work_.problem.q.dtype != DELTARULE_F32) {
      write_unrounded(work_.plan.d_query, d_query_);
      write_unrounded(work_.plan.d_key, d_key_);
      return;
    }
    __syncwarp();
    write_part(work_.plan.d_query, queries());
    write_part(work_.plan.d_key, keys());
  }

 private:
  static constexpr int kPairPlanes = Size::kShape.pair_planes();

  struct Memory {
    SharedVectors shared;
    float own_attention[kChunk];  // dP's diagonal, over all siblings; no gate depends on it
    RowDots dots[2][kChunk];
    alignas(16) std::byte tiles[2][tile_bytes(kPlanes, Size::kSpan)];
  };
  static_assert(sizeof(Memory) <= Size::kLastingBytes);

  // The transient memory holds dP and dA.
  static __device__ __forceinline__ Packed<kPairPlanes> stored_attention() {
    return {ptx::dynamic_shared() + Size::kLastingBytes};
  }
  static __device__ __forceinline__ Packed<kPairPlanes> stored_lower() {
    return {stored_attention().data + triangle_bytes(kPairPlanes)};
  }
  [[nodiscard]] __device__ __forceinline__ Tile<kPlanes> queries() const {
    return {memory_.tiles[0], Size::kSpan};
  }
  [[nodiscard]] __device__ __forceinline__ Tile<kPlanes> keys() const {
    return {memory_.tiles[1], Size::kSpan};
  }
  [[nodiscard]] __device__ __forceinline__ int64_t record() const {
    return record_of(work_, at_.place.slot, at_.head);
  }
  [[nodiscard]] __device__ __forceinline__ int column_of(int block) const {
    return at_.half * Size::kWarpBlocks + block;
  }
  [[nodiscard]] __device__ __forceinline__ int token_of(int element) const {
    return at_.row * kBlock + own_row(element);
  }

  // The gradients of the raw products q k^T and k k^T, strictly below the diagonal.
  __device__ __forceinline__ void share_matrices(const Products<Size>& sums) const {
    const TokenGates& gates = memory_.shared.gates;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int column = at_.half + 2 * index;
      if (column > at_.row) {
        continue;
      }
      Block attention, lower;
      float own[2] = {};
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const int late = token_of(element);
        const int early = column * kBlock + own_column(element);
        const float weight =
            ptx::exp2(gates.log2_decay[late] - gates.log2_decay[early]) * gates.key_norm[early];
        const float read = sums.attention[index][element] * weight * gates.query_norm[late];
        const float erase = -gates.beta[late] * gates.key_norm[late];
        attention[element] = early < late ? read : 0.0F;
        lower[element] = early < late ? sums.lower[index][element] * weight * erase : 0.0F;
        own[element / 2 % 2] = early == late ? read : own[element / 2 % 2];
      }
      stored_attention().store(at_.row, column, narrow<kPairPlanes>(attention));
      stored_lower().store(at_.row, column, narrow<kPairPlanes>(lower));
      if (column == at_.row && own_row(0) / 2 == own_column(0) / 2) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& total = memory_.own_attention[token_of(2 * half)];
          total = at_.sibling == 0 ? own[half] : total + own[half];
        }
      }
    }
  }

  __device__ __forceinline__ void scale_rows(Products<Size>& sums, RowDots (&dots)[2]) const {
    const TokenGates& gates = memory_.shared.gates;
    float query_scale[2], erase_scale[2], key_scale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = token_of(2 * half);
      const float decay = ptx::exp2(gates.log2_decay[token]);
      query_scale[half] = gates.query_norm[token] * decay;
      erase_scale[half] = -gates.beta[token] * gates.key_norm[token] * decay;
      key_scale[half] =
          gates.key_norm[token] * ptx::exp2(gates.log2_decay[kChunk - 1] - gates.log2_decay[token]);
    }
#pragma unroll
    for (int block = 0; block < Size::kWarpBlocks; ++block) {
      const Block key = widen(left(keys().block(at_.row, column_of(block))));
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const int half = element / 2 % 2;
        sums.query[block][element] *= query_scale[half];
        sums.erase[block][element] *= erase_scale[half];
        sums.key[block][element] *= key_scale[half];
        dots[half].leaving += key[element] * sums.key[block][element];
      }
    }
  }

  __device__ __forceinline__ void add_own_chunk(Products<Size>& sums) const {
    const Packed<kPairPlanes> attention = stored_attention();
    const Packed<kPairPlanes> lower = stored_lower();
#pragma unroll 1
    for (int early = 0; early <= at_.row; ++early) {
      const Left<kPairPlanes> reads = attention.block(at_.row, early);
      const Left<kPairPlanes> erases = lower.block(at_.row, early);
#pragma unroll
      for (int block = 0; block < Size::kWarpBlocks; ++block) {
        const Right<kPlanes> key = keys().block(early, column_of(block));
        add_product<true>(sums.query[block], reads, key);   // += dP K
        add_product<true>(sums.erase[block], erases, key);  // += dA K
      }
    }
#pragma unroll 1
    for (int late = at_.row; late < kChunkBlocks; ++late) {
      const Left<kPairPlanes> reads = attention.block(late, at_.row).transposed();
      const Left<kPairPlanes> erases = lower.block(late, at_.row).transposed();
#pragma unroll
      for (int block = 0; block < Size::kWarpBlocks; ++block) {
        // += dP^T Q + dA^T K
        add_product<true>(sums.key[block], reads, right(queries().block(late, column_of(block))));
        add_product<true>(sums.key[block], erases, right(keys().block(late, column_of(block))));
      }
    }
  }

  __device__ __forceinline__ void add_to_totals(const Products<Size>& sums, RowDots (&dots)[2]) {
#pragma unroll
    for (int block = 0; block < Size::kWarpBlocks; ++block) {
      const Block query = widen(left(queries().block(at_.row, column_of(block))));
      const Block key = widen(left(keys().block(at_.row, column_of(block))));
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        RowDots& row = dots[element / 2 % 2];
        row.running += query[element] * sums.query[block][element];
        row.running -= key[element] * sums.key[block][element];
        row.running += key[element] * sums.erase[block][element];
        d_query_[block][element] += sums.query[block][element];
        d_key_[block][element] += sums.erase[block][element] + sums.key[block][element];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowDots& row = dots[half];
      const RowDots total{quad_sum(row.running), quad_sum(row.leaving)};
      if (lane_index() % 4 == 0) {
        memory_.dots[at_.half][token_of(2 * half)] = total;
      }
    }
  }

  // By one warp, two neighbouring tokens to a lane.
  __device__ __forceinline__ void write_gates() const {
    const Plan& plan = work_.plan;
    const TokenGates& gates = memory_.shared.gates;
    const int first = 2 * lane_index();
    RowDots dots[2];
    float across = 0;  // from the pairs that reach past the chunk's end
#pragma unroll
    for (int key = 0; key < Size::kSpan; key += 32) {
      across += memory_.shared.carried[key + lane_index()];
    }
    across *= ptx::exp2(gates.log2_decay[kChunk - 1]);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const RowDots& low = memory_.dots[0][first + index];
      const RowDots& high = memory_.dots[1][first + index];
      dots[index] = {low.running + high.running, low.leaving + high.leaving};
      across += dots[index].leaving;
    }
    across = warp_sum(across);
    const float from_here = suffix_sum(dots[0].running + dots[1].running);

    const TokenWindow d_gate(plan.d_g.view, at_.place.chunk, at_.head, plan.spans);
    const TokenWindow d_beta(plan.d_beta.view, at_.place.chunk, at_.head, plan.spans);
    float d_bias = 0;
    float d_rate = 0;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int token = first + index;
      const float d_log_decay = across + (index == 0 ? from_here : from_here - dots[0].running);
      const float beta = gates.beta[token];
      d_bias += d_log_decay * gates.gate_slope[token];
      d_rate += d_log_decay * gates.rate_slope[token];
      d_gate.store(token, at_.span, d_log_decay * gates.gate_slope[token]);
      d_beta.store(token, at_.span,
                   beta_gradient(work_.problem, beta * memory_.shared.written[token], beta));
    }
    if (plan.parameter_parts != 0) {
      d_bias = warp_sum(d_bias);
      d_rate = warp_sum(d_rate);
      if (lane_index() == 0) {
        plan.d_dt_bias[record() * plan.spans + at_.span] = d_bias;
        plan.d_a_log[record() * plan.spans + at_.span] = d_rate;
      }
    }
  }

  __device__ __forceinline__ void write_part(const TokenView& view,
                                             const Tile<kPlanes>& tile) const {
    constexpr int kRowPieces = Size::kSpan / 2 / kPiece;
    const TokenWindow gradient(view, at_.place.chunk, at_.head, work_.problem.key_dim);
    const int column = column_of(0) * kBlock + lane_index() % kRowPieces * kPiece;
#pragma unroll 1
    for (int row = lane_index() / kRowPieces; row < kBlock; row += 32 / kRowPieces) {
      const int token = at_.row * kBlock + row;
      gradient.store_piece(token, at_.span * Size::kSpan + column, load_piece(tile, token, column));
    }
  }

  // Into the workspace, whose rows have room for whole pairs.
  __device__ __forceinline__ void write_unrounded(const TokenView& view,
                                                  const Block (&sums)[Size::kWarpBlocks]) const {
    const TokenWindow gradient(view, at_.place.chunk, at_.head, work_.problem.key_dim);
#pragma unroll
    for (int pair = 0; pair < 4 * Size::kWarpBlocks; ++pair) {
      const int block = pair / 4;
      const int element = pair % 4 * 2;
      const int channel = at_.span * Size::kSpan + column_of(block) * kBlock + own_column(element);
      if (gradient.holds(token_of(element), channel)) {
        *reinterpret_cast<float2*>(gradient.at(token_of(element), channel)) = {
            sums[block][element], sums[block][element + 1]};
      }
    }
  }

  const Work& work_;
  const Position& at_;
  Memory& memory_;
  Block d_query_[Size::kWarpBlocks];  // over the siblings so far
  Block d_key_[Size::kWarpBlocks];
};

}  // namespace

Status launch_scalar_gradients(const Work& work, const Queue& queue) {
  return with_planes(work.plan, [&]<int kPlanes>() {
    return launch_gradients<ScalarPolicy<kPlanes>>(work, queue);
  });
}

}  // namespace deltarule::detail::gpu::backward::sm80
