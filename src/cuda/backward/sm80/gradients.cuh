// The last pass. A block takes one chunk of one q/k head and streams value channels through these
// products, for one span of key channels and one sibling value head after another:
//
//     dO S^T    dR S^T    U dS^T    dO U^T    dR U^T    the diagonal of S dS^T
//
// The policy for scalar or per-channel gates then turns them into gradients.
#pragma once

#include "cuda/backward/common/moves.cuh"
#include "cuda/ops/gate_gradients.cuh"
#include "cuda/ops/l2_norm.cuh"

namespace deltarule::detail::gpu::backward::sm80 {

inline constexpr int kGradientThreads = 256;

__device__ __forceinline__ Copiers whole_block() { return {thread_index(), kGradientThreads}; }

// Where a block is in its work, and this warp's part: 16 tokens and half of the span.
struct Position {
  ChunkHead place;
  int warp;
  int row;
  int half;
  int span = 0;
  int sibling = 0;
  int head = 0;  // the value head

  // The two warps that share a scheduler take a short row of the triangle and a long one.
  __device__ __forceinline__ explicit Position(const Work& work)
      : place(work, work.problem.qk_heads),
        warp(uniform(warp_index())),
        row(warp < kChunkBlocks ? warp : 2 * kChunkBlocks - 1 - warp),
        half(warp / kChunkBlocks) {}
};

template <int kPlaneCount, bool kPerChannel>
struct Sizes {
  static constexpr GradientShape kShape{kPlaneCount, kPerChannel};
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kSpan = kShape.span();
  static constexpr int kSlice = kShape.slice();
  static constexpr int kStageTiles = kShape.stage_tiles();
  static constexpr int kStageBytes = kShape.stage_bytes();
  static constexpr int kStateBytes = kShape.state_bytes();
  static constexpr int kLastingBytes = kShape.lasting_bytes();
  static constexpr int kTransientBytes = kShape.transient_bytes();
  static constexpr int kSpanBlocks = kSpan / kBlock;
  static constexpr int kWarpBlocks = kSpanBlocks / 2;
};

template <typename Size>
struct Products {
  Block query[Size::kWarpBlocks];  // dO S^T
  Block erase[Size::kWarpBlocks];  // dR S^T
  Block key[Size::kWarpBlocks];    // U dS^T
  Block attention[2];              // dO U^T, in block columns `half` and `half + 2`
  Block lower[2];                  // dR U^T, likewise
  Block carried;                   // S dS^T, for key block `warp`
  float written = 0;               // this thread's part of U . dR
};

// What both policies keep in shared memory.
struct SharedVectors {
  alignas(16) TokenGates gates;
  float carried[128];     // for each key, S . dS
  float written[kChunk];  // for each token, U . dR
};

template <typename Size>
struct Stage {
  static constexpr int kPlanes = Size::kPlanes;
  static constexpr int kTileBytes = tile_bytes(kPlanes, Size::kSlice);

  Tile<kPlanes> d_out, update, d_residual, value;
  Packed<kPlanes> state, adjoint;  // transposed: [value block, key block]
  float* beta;

  __device__ __forceinline__ explicit Stage(std::byte* data)
      : d_out{data, Size::kSlice},
        update{data + kTileBytes, Size::kSlice},
        d_residual{data + 2 * kTileBytes, Size::kSlice},
        value{data + 3 * kTileBytes, Size::kSlice},
        state{data + Size::kStageTiles * kTileBytes},
        adjoint{state.data + Size::kStateBytes},
        beta(reinterpret_cast<float*>(adjoint.data + Size::kStateBytes)) {}

  __device__ __forceinline__ void fetch(const Work& work, const ChunkHead& place, int span,
                                        int head, int slice) const {
    const Plan& plan = work.plan;
    const Copiers copiers = whole_block();
    const int64_t record = record_of(work, place.slot, head);
    const auto fetch_rows = [&](const Rows& rows, const Tile<kPlanes>& tile) {
      RowWindow<kPlanes>::of(rows, place.chunk, head, slice * Size::kSlice).fetch(tile, copiers);
    };
    fetch_rows(plan.d_out, d_out);
    fetch_rows(plan.update, update);
    fetch_rows(plan.d_residual, d_residual);
    if (span == plan.spans - 1) {
      if (Size::kShape.per_channel && work.problem.w.present()) {
        fetch_rows(plan.value, value);
      }
      fetch_bytes(beta, plan.gates[record].beta, sizeof(TokenGates::beta), copiers);
    }
    constexpr int kRunBytes = Size::kSpanBlocks * kPlanes * kBlockBytes;
    const int row_bytes = plan.key_blocks * kPlanes * kBlockBytes;
#pragma unroll
    for (int run = 0; run < Size::kSlice / kBlock; ++run) {
      const int value_block = slice * (Size::kSlice / kBlock) + run;
      const int64_t offset =
          record * plan.state_bytes() + value_block * row_bytes + span * kRunBytes;
      const int existing = value_block < plan.value_blocks ? row_bytes - span * kRunBytes : 0;
      fetch_bytes(state.data + run * kRunBytes, plan.states + offset, kRunBytes, existing, copiers);
      fetch_bytes(adjoint.data + run * kRunBytes, plan.adjoints + offset, kRunBytes, existing,
                  copiers);
    }
  }

  __device__ __forceinline__ void multiply(const Position& at, Products<Size>& sums) const {
#pragma unroll
    for (int depth = 0; depth < Size::kSlice / kBlock; ++depth) {
      const Left<kPlanes> own_d_out = d_out.block(at.row, depth);
      const Left<kPlanes> own_d_residual = d_residual.block(at.row, depth);
      const Left<kPlanes> own_update = update.block(at.row, depth);
      const int first = depth * Size::kSpanBlocks;
#pragma unroll
      for (int block = 0; block < Size::kWarpBlocks; ++block) {
        const int index = first + at.half * Size::kWarpBlocks + block;
        const Right<kPlanes> before = state.block(index);
        add_product(sums.query[block], own_d_out, before);                      // dO S^T
        add_product(sums.erase[block], own_d_residual, before);                 // dR S^T
        add_product(sums.key[block], own_update, right(adjoint.block(index)));  // U dS^T
      }
      if (Size::kSpanBlocks == kGradientThreads / 32 || at.warp < Size::kSpanBlocks) {
        add_product(sums.carried, left(state.block(first + at.warp).transposed()),
                    right(adjoint.block(first + at.warp)));  // S dS^T
      }
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        if (const int column = at.half + 2 * index; column <= at.row) {
          const Right<kPlanes> earlier = update.block(column, depth).transposed();
          add_product(sums.attention[index], own_d_out, earlier);   // dO U^T
          add_product(sums.lower[index], own_d_residual, earlier);  // dR U^T
        }
      }
    }
  }
};

// dv = w dR and dw = v dR, a piece to a thread. A scalar beta's gradient is U . dR / beta.
template <typename Size, bool kMayHaveWriteGate>
class ValueGradients {
 public:
  static constexpr int kRowPieces = Size::kSlice / kPiece;

  __device__ __forceinline__ ValueGradients(const Work& work, const Position& at)
      : d_value_(work.gradients.v, at.place.chunk, at.head, work.problem.value_dim),
        write_(work.problem.w, at.place.chunk, at.head, work.problem.value_dim),
        d_write_(work.plan.d_w.view, at.place.chunk, at.head, work.problem.value_dim) {}

  static __device__ __forceinline__ int row() { return thread_index() / kRowPieces; }

  [[nodiscard]] __device__ __forceinline__ float write_slice(const Stage<Size>& stage,
                                                             int slice) const {
    if (row() >= kChunk) {
      return 0;
    }
    const int column = thread_index() % kRowPieces * kPiece;
    const int channel = slice * Size::kSlice + column;
    const bool gated = kMayHaveWriteGate && write_.rows != 0;
    const Piece d_residual = load_piece(stage.d_residual, row(), column);
    Piece d_write = load_piece(gated ? stage.value : stage.update, row(), column);
    Piece d_value = gated ? write_.load_piece(row(), channel) : Piece{};
    float written = 0;
#pragma unroll
    for (int index = 0; index < kPiece; ++index) {
      d_value.at[index] = d_residual.at[index] * (gated ? d_value.at[index] : stage.beta[row()]);
      written += d_write.at[index] *= d_residual.at[index];
    }
    d_value_.store_piece(row(), channel, d_value);
    if (gated) {
      d_write_.store_piece(row(), channel, d_write);
    }
    return written;
  }

 private:
  TokenWindow d_value_, write_, d_write_;
};

// The next barrier makes these visible.
template <typename Size>
__device__ __forceinline__ void share_sums(const Position& at, const Products<Size>& sums,
                                           SharedVectors& shared) {
  constexpr int kRowPieces = Size::kSlice / kPiece;
  const float written = sum_lanes<1, kRowPieces / 2>(sums.written);
  if (thread_index() % kRowPieces == 0 && thread_index() / kRowPieces < kChunk) {
    shared.written[thread_index() / kRowPieces] = written;
  }
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    if (own_row(element) == own_column(element) && at.warp < Size::kSpanBlocks) {
      shared.carried[at.warp * kBlock + own_row(element)] = sums.carried[element];
    }
  }
}

// The policies treat the norms as constants. This takes out the part of each row of the gradient
// that lies along the row itself, which the norm hides from the loss.
__device__ __forceinline__ void project_rows(const Work& work, const Position& at) {
  const Problem& problem = work.problem;
  const bool of_keys = thread_index() >= kGradientThreads / 2;
  const TokenWindow input(of_keys ? problem.k : problem.q, at.place.chunk, at.head,
                          problem.key_dim);
  const TokenWindow whole(of_keys ? work.plan.d_key : work.plan.d_query, at.place.chunk, at.head,
                          problem.key_dim);
  const TokenWindow gradient(of_keys ? work.gradients.k : work.gradients.q, at.place.chunk, at.head,
                             problem.key_dim);
  const int row = thread_index() / 2 % kChunk;
  const int first = thread_index() % 2 * kPiece;
  float squares = 0;
  float along = 0;
#pragma unroll 2
  for (int channel = first; channel < problem.key_dim; channel += 2 * kPiece) {
    const Piece x = input.load_piece(row, channel);
    const Piece dx = whole.load_piece(row, channel);
#pragma unroll
    for (int index = 0; index < kPiece; ++index) {
      squares += x.at[index] * x.at[index];
      along += x.at[index] * dx.at[index];
    }
  }
  const float part = sum_lanes<1, 1>(along) / squared_norm(sum_lanes<1, 1>(squares));
  for (int channel = first; channel < problem.key_dim; channel += 2 * kPiece) {
    const Piece x = input.load_piece(row, channel);
    Piece dx = whole.load_piece(row, channel);
#pragma unroll
    for (int index = 0; index < kPiece; ++index) {
      dx.at[index] -= part * x.at[index];
    }
    gradient.store_piece(row, channel, dx);
  }
}

// Keeps the ring full, across heads and spans.
template <typename Size>
class SliceRing {
 public:
  __device__ __forceinline__ explicit SliceRing(const Work& work)
      : stages_(work.plan.gradient_stages),
        slices_(ceil_div(work.problem.value_dim, Size::kSlice)),
        data_(ptx::dynamic_shared() + Size::kLastingBytes +
              (stages_ == 1 ? 0 : Size::kTransientBytes)) {}

  [[nodiscard]] __device__ __forceinline__ int slices() const { return slices_; }

  __device__ __forceinline__ void refill(const Work& work, const ChunkHead& place) {
    if (span_ < work.plan.spans) {
      Stage<Size>(data_ + free_stage_ * Size::kStageBytes)
          .fetch(work, place, span_, sibling_head(work.problem.q, place.head, sibling_), slice_);
    }
    free_stage_ = free_stage_ + 1 == stages_ ? 0 : free_stage_ + 1;
    if (++slice_ == slices_) {
      slice_ = 0;
      if (++sibling_ * work.problem.qk_heads == work.problem.value_heads) {
        sibling_ = 0;
        ++span_;
      }
    }
  }

  // The oldest stage is the next to be refilled.
  [[nodiscard]] __device__ __forceinline__ Stage<Size> current() const {
    return Stage<Size>(data_ + free_stage_ * Size::kStageBytes);
  }

 private:
  int stages_, slices_;
  std::byte* data_;
  int span_ = 0, sibling_ = 0, slice_ = 0, free_stage_ = 0;
};

template <typename Policy>
__global__ void __launch_bounds__(kGradientThreads, 1)
    chunk_gradients(const __grid_constant__ Work work) {
  using Size = typename Policy::Size;
  const Problem& problem = work.problem;
  const int stages = work.plan.gradient_stages;
  Position at(work);
  if (at.place.chunk.rows == 0) {
    return;
  }
  SliceRing<Size> ring(work);
#pragma unroll 1
  for (int stage = 1; stage < stages; ++stage) {
    turn_ring(stages, true, [&] { ring.refill(work, at.place); });
  }
  for (at.span = 0; at.span < work.plan.spans; ++at.span) {
    Policy policy(work, at);
    for (at.sibling = 0; at.sibling * problem.qk_heads < problem.value_heads; ++at.sibling) {
      at.head = sibling_head(problem.q, at.place.head, at.sibling);
      const ValueGradients<Size, Size::kShape.per_channel> values(work, at);
      Products<Size> sums;
      policy.start_loads();
#pragma unroll 1
      for (int slice = 0; slice < ring.slices(); ++slice) {
        turn_ring(stages, false, [&] {
          if (slice == 0) {
            policy.start_copies();
          }
          ring.refill(work, at.place);
        });
        ring.current().multiply(at, sums);
        if (at.span == work.plan.spans - 1) {
          sums.written += values.write_slice(ring.current(), slice);
        }
      }
      // Else the ring has already waited for the policy's copies, and is clear of its memory.
      if (ring.slices() < stages || stages == 1) {
        ptx::wait_copies<0>();
        __syncthreads();  // the policy's copies have arrived
      }
      policy.finish_head(sums);
    }
    policy.finish_span();
  }
  if (problem.l2_norm) {
    __syncthreads();  // all of dq and dk is written
    project_rows(work, at);
  }
}

template <typename Policy>
Status launch_gradients(const Work& work, const Queue& queue) {
  const int bytes = Policy::Size::kShape.shared_bytes(work.plan.gradient_stages);
  return gpu::launch(chunk_gradients<Policy>,
                     chunk_grid(work, work.problem.qk_heads, kGradientThreads, bytes), queue, work);
}

}  // namespace deltarule::detail::gpu::backward::sm80
