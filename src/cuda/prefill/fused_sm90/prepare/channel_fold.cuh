// Folds per-channel decay into a block's q and k, over one panel, in one warp's registers. The
// state's operands measure it from the block's start or to its end, and so only shrink. Each is
// also one side of a Gram matrix's corner. The other side then grows, over at most half of the
// block, which bf16 can span.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_gates.cuh"
#include "cuda/prefill/fused_sm90/prepare/norms.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Eight neighbouring channels of a token.
struct alignas(16) Octet {
  uint32_t pairs[4];

  __device__ __forceinline__ void store(uint4& unit) const {
    unit = reinterpret_cast<const uint4&>(pairs);
  }
};

// A slab of one of the caller's tensors. A lane has an octet of its quad's token in each half of
// the block.
struct RawRows {
  Octet halves[2];

  __device__ __forceinline__ void load(const std::byte* first, const TokenView& view, int slab,
                                       const BlockPlace& place) {
    const unsigned column = 4 * place.lane.column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reinterpret_cast<uint4&>(halves[half]) =
          __ldg(place.row<uint4>(first + 2 * column, static_cast<int32_t>(view.token_stride) * 2,
                                 8 * half + place.lane.row()) +
                slab * kSlabColumns / 8);
    }
  }

  // squares += X X^T
  __device__ __forceinline__ void add_squares(Block& squares) const {
    const auto& [upper, lower] = halves;
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      const LeftFragment<Bf16> rows{
          {{upper.pairs[pair], lower.pairs[pair], upper.pairs[pair + 1], lower.pairs[pair + 1]}}};
      add_product(squares, rows, transposed(rows));
    }
  }

  // Of GDN-2's erase gates.
  __device__ __forceinline__ void activate(const Problem& problem) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      uint32_t& pair = halves[e / 4].pairs[e % 4];
      const float2 raw = unpack<Bf16>(pair);
      pair = pack<Bf16>(erase_gate(problem, raw.x), erase_gate(problem, raw.y));
    }
  }
};

struct RawSlab {
  RawRows queries;
  RawRows keys;
  RawRows erase_gates;
};

// What is on its way from the caller's tensors, beside the gates.
template <typename Shape>
struct RawOperands {
  RawSlab slabs[kOwnSlabs] = {};
  RawScalar beta;  // of this thread's own token

  __device__ __forceinline__ void load(const Problem& problem, const ChunkRows& rows, bool silent,
                                       const BlockPlace& place) {
    const auto load_rows = [&](RawRows RawSlab::*tensor, const std::byte* first,
                               const TokenView& view) {
#pragma unroll
      for (int slab = 0; slab < kOwnSlabs; ++slab) {
        (slabs[slab].*tensor).load(first, view, slab, place);
      }
    };
    load_rows(&RawSlab::keys, rows.keys, problem.k);
    if (!silent) {
      load_rows(&RawSlab::queries, rows.queries, problem.q);
    }
    if constexpr (Shape::kChannelGates) {
      load_rows(&RawSlab::erase_gates, rows.betas, problem.beta);
    } else {
      const TokenView& view = problem.beta;
      const int32_t stride = static_cast<int32_t>(view.token_stride) * element_bytes(view.dtype);
      const int token = own_token(place.lane) - place.lane.warp * kBlock;
      beta = RawScalar({place.row<char>(rows.betas, stride, token), view.dtype});
    }
  }

  // Tokens past the chunk's end get zero, and so write nothing. GDN-2's is in its erasers.
  [[nodiscard]] __device__ __forceinline__ float own_beta(const Problem& problem,
                                                          const BlockPlace& place) const {
    const bool given = !Shape::kChannelGates && problem.beta.present();
    const float value = given ? erase_gate(problem, beta.value()) : 1.0F;
    return own_token(place.lane) <= place.last ? value : 0.0F;
  }
};

// Over one panel's channels.
struct PanelSums {
  float grams[kCorners][4] = {};  // two entries of K K^T, and then two of Q K^T
  float2 squares = {};            // of this thread's own k and q
};

__device__ __forceinline__ float2 exp2_of(float2 exponents, float sign = 1.0F) {
  return {ptx::exp2(sign * exponents.x), ptx::exp2(sign * exponents.y)};
}

__device__ __forceinline__ uint32_t rounded_product(float2 left, float2 right) {
  return pack<Bf16>(left.x * right.x, left.y * right.y);
}

// Eight tokens' rows of a slab, as the state takes them.
struct Folded {
  Octet queries = {};
  Octet erasers;
  Octet keys;

  template <bool kOutputs>
  __device__ __forceinline__ void store(Slab& slab, int half, const Lane& lane) const {
    if constexpr (kOutputs) {
      queries.store(slab.queries.own(half, lane));
    }
    erasers.store(slab.erasers.own(half, lane));
    keys.store(slab.keys.own(half, lane));
  }

  // corner += (b K) columns^T and Q columns^T
  __device__ __forceinline__ void add_grams(float (&corner)[4], const Octet& columns) const {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      ptx::mma_16x8x16<Bf16>(corner,
                             {erasers.pairs[pair], queries.pairs[pair], erasers.pairs[pair + 1],
                              queries.pairs[pair + 1]},
                             columns.pairs[pair], columns.pairs[pair + 1]);
    }
  }
};

// Gives the state's operands, and in `grown` their opposites: the queries and erasers over
// exp(G_end - G), and the keys over exp(G). The compiler drops those that are not used.
template <typename Shape, bool kOutputs>
__device__ __forceinline__ Folded fold_half(Folded& grown, const RawSlab& raw, const Gates& gates,
                                            int half, const Lane& lane) {
  GateSums sums[4];
  gates.sum(sums, spans_of(half, lane));
  Folded folded;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const auto fold = [&](Octet Folded::*member, float2 entries, float2 shrink, float2 grow) {
      (folded.*member).pairs[pair] = rounded_product(entries, exp2_of(shrink));
      (grown.*member).pairs[pair] = rounded_product(entries, exp2_of(grow, -1.0F));
    };
    const auto& [from_start, to_end] = sums[pair];
    const float2 key = unpack<typename Shape::Key>(raw.keys.halves[half].pairs[pair]);
    float2 eraser = key;
    if constexpr (Shape::kChannelGates) {
      const float2 erase = unpack<Bf16>(raw.erase_gates.halves[half].pairs[pair]);
      eraser = {key.x * erase.x, key.y * erase.y};
    }
    fold(&Folded::erasers, eraser, from_start, to_end);
    fold(&Folded::keys, key, to_end, from_start);
    if constexpr (kOutputs) {
      const float2 query = unpack<typename Shape::Key>(raw.queries.halves[half].pairs[pair]);
      fold(&Folded::queries, query, from_start, to_end);
    }
  }
  return folded;
}

// Into `slabs`, once await_slabs() has returned.
template <typename Shape, bool kOutputs, typename Await>
__device__ __forceinline__ void fold_block(PanelSums& sums, RawGates& raw_gates,
                                           RawSlab (&operands)[kOwnSlabs], const Problem& problem,
                                           const Upcoming& upcoming, const BlockPlace& place,
                                           Slab* slabs, const Await& await_slabs) {
  const Lane& lane = place.lane;
  raw_gates.activate(problem, upcoming, place);
  float decays[kOwnSlabs] = {raw_gates.block_decay(0, lane.index),
                             raw_gates.block_decay(1, lane.index)};
  Gates gates(raw_gates, lane);
  // A NaN spoils the system in both halves of the head, and so sends both to the token loop.
  sums.grams[kUpper][0] = gates.any_grows() ? __builtin_nanf("") : 0.0F;
  gates.limit();
  if (Shape::kMayNormalise && problem.l2_norm) {
    const auto square = [&](RawRows RawSlab::*tensor) {
      Block products;
#pragma unroll
      for (int slab = 0; slab < kOwnSlabs; ++slab) {
        (operands[slab].*tensor).add_squares(products);
      }
      return own_square(products, lane);
    };
    sums.squares = {square(&RawSlab::keys), kOutputs ? square(&RawSlab::queries) : 0.0F};
  }

#pragma unroll 1
  for (int slab = 0;; ++slab) {
    if (Shape::kChannelGates && problem.beta_activation != DELTARULE_BETA_IDENTITY) {
      operands[0].erase_gates.activate(problem);
    }
    Folded grown[2];
    const Folded upper = fold_half<Shape, kOutputs>(grown[0], operands[0], gates, 0, lane);
    upper.add_grams(sums.grams[kUpper], grown[0].keys);
    if (slab == 0) {  // here, the branch also keeps ptxas from mixing the halves, and spilling
      await_slabs();
    }
    slabs[slab].decay.put(RawGates::own_channel(lane.index), decays[0]);
    upper.store<kOutputs>(slabs[slab], 0, lane);
    const Folded lower = fold_half<Shape, kOutputs>(grown[1], operands[0], gates, 1, lane);
    lower.store<kOutputs>(slabs[slab], 1, lane);
    lower.add_grams(sums.grams[kBetween], grown[0].keys);
    grown[1].add_grams(sums.grams[kLower], lower.keys);
    if (slab == 1) {
      return;
    }
    operands[0] = operands[1];
    decays[0] = decays[1];
    gates.advance();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
