// Folds per-channel decay into a block's q and k, over one panel, in one warp's registers. The
// state's operands measure it from the block's start or end, and so only shrink. The Gram matrices
// need a factor and its reciprocal, and measure from the middle, where both fit bf16's range.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_gates.cuh"
#include "cuda/prefill/fused_sm90/prepare/norms.cuh"
#include "cuda/ptx/opaque.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Half a panel of a block. A lane has eight neighbouring channels of its quad's two rows.
struct HalfRows {
  alignas(16) uint32_t pairs[2][4];

  __device__ __forceinline__ void load(const std::byte* first, const TokenView& view, int half,
                                       const BlockPlace& place) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      reinterpret_cast<uint4&>(pairs[row]) =
          place.load(first + unsigned{2} * column(half, place.lane),
                     static_cast<int32_t>(view.token_stride) * 2, 8 * row + place.lane.row());
    }
  }

  __device__ __forceinline__ void store(Panel<kBlock>& panel, int half, const Lane& lane) const {
    uint4* first = &panel.at<uint4>(lane.row(), column(half, lane));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      first[row * 8 * kPanelRowBytes / 16] = reinterpret_cast<const uint4&>(pairs[row]);
    }
  }

  // Of this thread's own token.
  [[nodiscard]] __device__ __forceinline__ float square(const Lane& lane) const {
    Block block;
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      const LeftFragment<Bf16> rows{
          {{pairs[0][pair], pairs[1][pair], pairs[0][pair + 1], pairs[1][pair + 1]}}};
      add_product(block, rows, transposed(rows));  // X X^T
    }
    return own_square(block, lane);
  }

  // Of GDN-2's erase gates.
  __device__ __forceinline__ void activate(const Problem& problem) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float2 raw = unpack<Bf16>(pairs[e / 4][e % 4]);
      pairs[e / 4][e % 4] = pack<Bf16>(erase_gate(problem, raw.x), erase_gate(problem, raw.y));
    }
  }

  __device__ __forceinline__ static int column(int half, const Lane& lane) {
    return half * kHalfColumns + 4 * lane.column();
  }
};

// They come as the caller's q, GDN-2's erase gates and k, and leave as a Slab holds them.
template <typename Shape>
struct Operands {
  HalfRows queries;
  HalfRows erasers;
  HalfRows keys;

  __device__ __forceinline__ void load(const Problem& problem, const ChunkRows& rows, int half,
                                       const BlockPlace& place) {
    keys.load(rows.keys, problem.k, half, place);
    if constexpr (!Shape::kSummarises) {
      queries.load(rows.queries, problem.q, half, place);
    }
    if constexpr (Shape::kChannelGates) {
      erasers.load(rows.erase_gates, problem.beta, half, place);
    }
  }

  __device__ __forceinline__ void store(Slab& slab, int half, const Lane& lane) const {
    if constexpr (!Shape::kSummarises) {
      queries.store(slab.queries, half, lane);
    }
    erasers.store(slab.erasers, half, lane);
    keys.store(slab.keys, half, lane);
  }
};

// Over one panel's channels.
struct PanelSums {
  float grams[kCorners][4] = {};  // as CornerEntries
  float2 squares = {};            // of this thread's own k and q
};

__device__ __forceinline__ float2 exp2_of(float2 exponents, float sign = 1.0F) {
  return {ptx::exp2(sign * exponents.x), ptx::exp2(sign * exponents.y)};
}

__device__ __forceinline__ uint32_t rounded_product(float2 left, float2 right) {
  return pack<Bf16>(left.x * right.x, left.y * right.y);
}

// Sixteen channels: each lane's pairs number `pair` and `pair` + 2.
template <typename Shape>
__device__ __forceinline__ void fold_step(Operands<Shape>& folded, PanelSums& sums,
                                          const Gates& gates, const Spans& spans, int pair) {
  float2 from_start[2][2];
  float2 from_middle[2][2];
  float2 to_end[2][2];
  gates.sum(from_start, spans.from_start, 2 * pair);
  gates.sum(from_middle, spans.from_middle, 2 * pair);
  gates.sum(to_end, spans.to_end, 2 * pair);

  uint32_t rows[2][4] = {};  // eight erasers above their queries
  uint32_t columns[2][2];
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int row = e / 2;
    const int quad = e % 2;
    const auto entry = [&](HalfRows& tensor) -> uint32_t& {
      return tensor.pairs[row][2 * quad + pair];
    };
    const float2 for_state = exp2_of(from_start[row][quad]);
    const float2 for_gram = exp2_of(from_middle[row][quad]);
    const float2 key = unpack<typename Shape::Key>(entry(folded.keys));
    float2 eraser = key;
    if constexpr (Shape::kChannelGates) {
      const float2 erase = unpack<Bf16>(entry(folded.erasers));
      eraser = {key.x * erase.x, key.y * erase.y};
    }
    entry(folded.erasers) = rounded_product(eraser, for_state);
    entry(folded.keys) = rounded_product(key, exp2_of(to_end[row][quad]));
    rows[row][2 * quad] = rounded_product(eraser, for_gram);
    columns[row][quad] = rounded_product(key, exp2_of(from_middle[row][quad], -1.0F));
    if constexpr (!Shape::kSummarises) {
      const float2 query = unpack<typename Shape::Key>(entry(folded.queries));
      entry(folded.queries) = rounded_product(query, for_state);
      rows[row][2 * quad + 1] = rounded_product(query, for_gram);
    }
  }
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {  // (b K) K^T and Q K^T
    const auto& keys = columns[corner == kLower ? 1 : 0];
    ptx::mma_16x8x16<Bf16>(sums.grams[corner], rows[corner == kUpper ? 0 : 1], keys[0], keys[1]);
  }
  ptx::pin(folded.keys.pairs);
  ptx::pin(folded.erasers.pairs);
  if constexpr (!Shape::kSummarises) {
    ptx::pin(folded.queries.pairs);
  }
}

// What is on its way from the caller's tensors: half a panel at a time.
template <typename Shape>
struct Arrivals {
  RawGates gates = {};
  Operands<Shape> operands = {};
};

// Into `slab`, once await_slab() has returned. The first half's loads have been issued.
template <typename Shape, typename Await>
__device__ __forceinline__ void fold_block(PanelSums& sums, Arrivals<Shape>& arrivals,
                                           const Problem& problem, const Upcoming& upcoming,
                                           const BlockPlace& place, Slab& slab,
                                           const Await& await_slab) {
  const Lane& lane = place.lane;
  Operands<Shape>& operands = arrivals.operands;
  // Otherwise the second half's addresses are found before the loop, and held throughout.
  const auto again = [&] {
    return BlockPlace{{lane.group, lane.warp, ptx::opaque(lane.index)}, upcoming.chunk.count - 1};
  };
#pragma unroll 1
  for (int half = 0;; ++half) {
    arrivals.gates.activate(problem, upcoming, half, place);
    const BlockDecay decay(arrivals.gates, lane.index);
    Gates gates(arrivals.gates);
    // A NaN spoils the system in both halves of the head, and so sends both to the token loop.
    sums.squares.x = gates.any_grows() ? __builtin_nanf("") : sums.squares.x;
    gates.limit();
    if (Shape::kChannelGates && problem.beta_activation != DELTARULE_BETA_IDENTITY) {
      operands.erasers.activate(problem);
    }
    if (Shape::kMayNormalise && problem.l2_norm) {
      sums.squares.x += operands.keys.square(lane);
      if constexpr (!Shape::kSummarises) {
        sums.squares.y += operands.queries.square(lane);
      }
    }
    const Spans spans(lane);
    fold_step(operands, sums, gates, spans, 0);
    if (half == 0) {  // here, the branch also keeps ptxas from mixing the steps, and spilling
      await_slab();
    }
    slab.decay[half * kHalfColumns + lane.index] = decay.own(lane.index);
    fold_step(operands, sums, gates, spans, 1);
    operands.store(slab, half, lane);
    if (half == 1) {
      return;
    }
    arrivals.gates.load(problem.g, upcoming.rows, 1, again());
    operands.load(problem, upcoming.rows, 1, again());
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
