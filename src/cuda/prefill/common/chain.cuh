// Finds the state at the start of each piece of a sequence, by S = M S + N. Block (x, y) takes
// strip x of head y. A warp takes 16 keys of the result, and holds their rows of M in registers.
#pragma once

#include <algorithm>

#include "core/problem.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/lanes.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::chain {

inline constexpr int kColumns = 16;  // of a strip
inline constexpr int kMostKeys = 128;
inline constexpr int kWarpKeys = 16;
inline constexpr int kMostWarps = kMostKeys / kWarpKeys;

// fp32 matrices with a slot for each piece, padded to whole strips and warps. A piece's start may
// lie where the N before it does.
struct Links {
  StateView added;      // N, in rows of one key
  int64_t transitions;  // how many elements after its N each M lies, with the same strides
  StateView starts;
};

// A lane's entries of a strip, transposed, as two accumulators. It has four neighbouring keys, so
// that 16 bytes of a row of M meet its entries as they stand.
struct Entries {
  float tiles[2][4];

  // Calls visit(entry, key, column of the head).
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    const int first_key = kWarpKeys * warp_index() + 4 * quad_lane();
    const int first_column = kColumns * static_cast<int>(blockIdx.x) + 2 * quad_index();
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

  __device__ __forceinline__ void load(const Problem& problem, const Links& links, int piece) {
    const StateView& view = links.added;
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
          reinterpret_cast<const float4*>(row(key) + links.transitions) + quad_lane();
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

// Runs from a slot of `source`, or from zero if that is negative, and stores the starts of pieces
// `first` to `last`. So the first has a copy of the initial state, which the last may overwrite.
__device__ __forceinline__ void run(const Problem& problem, const Links& links, int first, int last,
                                    const StateView& source, int64_t slot) {
  __shared__ SharedStrip strips[2];
  const auto head = static_cast<int>(blockIdx.y);
  Summary summaries[2];
  if (first < last) {
    summaries[0].load(problem, links, first);
  }
  Entries state = {};
  if (slot >= 0) {
    state.for_each([&](float& entry, int key, int column) {
      entry = load_element(source.data, source.dtype,
                           source.offset(slot, head) +
                               min(key, problem.key_dim - 1) * source.key_stride +
                               min(column, problem.value_dim - 1) * source.value_stride);
    });
  }
  const auto store = [&, &view = links.starts](int piece) {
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
        summaries[1 - parity].load(problem, links, piece + 1);
      }
      state = apply(summaries[parity], state, strips[parity]);
    }
  }
  store(last);
  __syncthreads();  // the strips are read, before another run's
}

// The layers take the sequences in turn. There are at most `pieces` pieces, and `blocks` blocks
// unless one layer has more.
inline Grid grid_for(const Problem& problem, int32_t pieces, int32_t blocks) {
  const int32_t strips = ceil_div(problem.value_dim, kColumns);
  const int64_t sequences = std::min<int64_t>(problem.sequences, pieces / 2);
  const int64_t layers = std::min<int64_t>(blocks / (strips * problem.value_heads), sequences);
  return {.blocks = dim3(strips, problem.value_heads, std::max<int64_t>(layers, 1)),
          .threads = static_cast<unsigned>(32 * ceil_div(problem.key_dim, kWarpKeys)),
          .overlaps_prior = true};
}

}  // namespace deltarule::detail::gpu::prefill::chain
