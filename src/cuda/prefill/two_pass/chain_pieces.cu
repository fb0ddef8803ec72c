// Finds the state at the start of each piece of a cut sequence, by S = M S + N. A block takes a
// strip of one head. A warp takes 16 keys of the result, and holds their rows of M in registers.
#include <algorithm>

#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/lanes.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

constexpr int kWarpKeys = 16;
constexpr int kMostWarps = kMostCutKeys / kWarpKeys;

// A lane's entries of a strip, transposed, as two accumulators. It has four neighbouring keys, so
// that 16 bytes of a row of M meet its entries as they stand.
struct Entries {
  float tiles[2][4];

  // Calls visit(entry, key, column of the head).
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    const int first_key = kWarpKeys * warp_index() + 4 * quad_lane();
    const int first_column = kStripColumns * static_cast<int>(blockIdx.x) + 2 * quad_index();
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      visit(tiles[index / 4][index % 4], first_key + index / 4 * 2 + index % 2,
            first_column + index / 2 % 2);
    }
  }
};

// A lane's entries of 16x16 of M: a row for each tile of the result.
struct Square {
  float4 rows[2];

  // sums += M S, over the keys of one of the state's two tiles.
  template <bool kSplit>
  __device__ __forceinline__ void multiply(Entries& sums, const LeftOperand<kSplit>& state,
                                           int half) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const float4& row = rows[tile];
      multiply_add(sums.tiles[tile], state,
                   RightOperand<kSplit>(half == 0 ? row.x : row.z, half == 0 ? row.y : row.w));
    }
  }
};

// A lane's part of a piece's [N, M]. Keys past the last repeat it, and M has zeros for them.
struct Summary {
  Entries added;
  Square own;                      // on the diagonal
  Square others[kMostWarps] = {};  // by the warp whose keys they meet

  __device__ __forceinline__ void load(const Problem& problem, const StateView& view, int piece) {
    const float* data =
        static_cast<const float*>(view.data) + view.offset(piece, static_cast<int>(blockIdx.y));
    const auto row = [&](int key) {
      return data + min(key, problem.key_dim - 1) * static_cast<int>(view.key_stride);
    };
    added.for_each([&](float& entry, int key, int column) { entry = row(key)[column]; });
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const int key = kWarpKeys * warp_index() + quad_index() / 2 * 4 + 2 * tile + quad_index() % 2;
      const auto* first =
          reinterpret_cast<const float4*>(row(key) + transition_column(problem)) + quad_lane();
      own.rows[tile] = first[4 * warp_index()];
#pragma unroll
      for (int warp = 0; warp < kMostWarps; ++warp) {
        if (warp < warp_count() && warp != warp_index()) {
          others[warp].rows[tile] = first[4 * warp];
        }
      }
    }
  }
};

using SharedStrip = float4[kMostWarps][2][32];

// For the other warps, whose products truncate M: the strip makes up for that.
__device__ __forceinline__ void share(const Entries& state, SharedStrip& strip) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto entry = [&](int index) {
      return rounding_to_tf32(kTf32Shrinkage * state.tiles[half][index]);
    };
    strip[warp_index()][half][lane_index()] = {entry(0), entry(2), entry(1), entry(3)};
  }
}

// M is near the identity when little is written, so its diagonal blocks need split products. The
// rest is as small as the writes were, and TF32 is as fine as the operands that formed it.
__device__ __forceinline__ Entries apply(const Summary& summary, const Entries& state,
                                         const SharedStrip& strip) {
  Entries sums[2] = {summary.added, {}};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    summary.own.multiply(sums[half], LeftOperand<true>(state.tiles[half]), half);
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      const float4 four = strip[min(warp, warp_count() - 1)][half][lane_index()];
      summary.others[warp].multiply(sums[half],
                                    LeftOperand<false>({four.x, four.z, four.y, four.w}), half);
    }
  }
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    sums[0].tiles[index / 4][index % 4] += sums[1].tiles[index / 4][index % 4];
  }
  return sums[0];
}

// The first piece gets a copy of the initial state, which the last may overwrite before it starts.
__device__ __forceinline__ void chain_sequence(const Problem& problem, const Pieces& pieces,
                                               int first, int last, int64_t read_slot) {
  __shared__ SharedStrip strips[2];
  const auto head = static_cast<int>(blockIdx.y);
  Summary summaries[2];
  summaries[0].load(problem, pieces.summaries, first);
  Entries state = {};
  if (const StateView& initial = problem.initial_state; read_slot >= 0) {
    state.for_each([&](float& entry, int key, int column) {
      entry = load_element(initial.data, initial.dtype,
                           initial.offset(read_slot, head) +
                               min(key, problem.key_dim - 1) * initial.key_stride +
                               min(column, problem.value_dim - 1) * initial.value_stride);
    });
  }
  const auto store = [&, &view = pieces.starts](int piece) {
    float* data = static_cast<float*>(view.data) + view.offset(piece, head);
    state.for_each([&](float& entry, int key, int column) {
      data[key * static_cast<int>(view.key_stride) + column * static_cast<int>(view.value_stride)] =
          entry;
    });
  };
#pragma unroll 1
  for (int piece = first; piece < last;) {
#pragma unroll
    for (int parity = 0; parity < 2 && piece < last; ++parity, ++piece) {
      share(state, strips[parity]);
      store(piece);
      __syncthreads();  // every warp's keys are there
      if (piece + 1 < last) {
        summaries[1 - parity].load(problem, pieces.summaries, piece + 1);
      }
      state = apply(summaries[parity], state, strips[parity]);
    }
  }
  store(last);
  __syncthreads();  // the strips are read, before another sequence's
}

// The layers of the grid take the cut sequences in turn.
__global__ __launch_bounds__(32 *
                             kMostWarps) void chain_pieces(const __grid_constant__ Problem problem,
                                                           const __grid_constant__ Pieces pieces,
                                                           int32_t* trace) {
  ptx::wait_for_prior_grid();
  for (int first = 0, turn = 0; first < pieces.model.capacity; ++turn) {
    const Piece piece = pieces.at(first);
    if (piece.later == 0) {
      return;
    }
    const Sequence sequence = resolve_sequence(problem, piece.sequence);
    if (turn % gridDim.z == blockIdx.z && !sequence.skipped) {
      chain_sequence(problem, pieces, first, first + piece.later, sequence.read_slot);
      if (trace != nullptr && thread_index() == 0) {
        atomicOr(trace, DELTARULE_SPLIT_SEGMENTS);
      }
    }
    first += piece.later + 1;
  }
}

}  // namespace

Status launch_chain(const Problem& problem, const Pieces& pieces, const Queue& queue) {
  const PieceModel& model = pieces.model;
  const int64_t sequences = std::min<int64_t>(problem.sequences, model.capacity / 2);
  const int64_t layers =
      std::clamp<int64_t>(model.multiprocessors / model.chain.blocks, 1, sequences);
  const Grid grid = {
      .blocks = dim3(ceil_div(problem.value_dim, kStripColumns), problem.value_heads, layers),
      .threads = static_cast<unsigned>(32 * ceil_div(problem.key_dim, kWarpKeys)),
      .overlaps_prior = true};
  return gpu::launch(chain_pieces, grid, queue, problem, pieces, queue.trace.splits);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
