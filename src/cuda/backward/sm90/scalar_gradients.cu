// Hopper's gradients for scalar gates. A warpgroup takes one chunk of the stretch, and forms three
// sums for its tokens, with dP and dA the decayed dO U^T and -dv U^T below the diagonal:
//
//     as a query:        exp(G) dO S^T          + dP K
//     as an erasing key: -exp(G) dv S^T         + dA K
//     as a written key:  exp(G_end - G) U dS^T  + dP^T Q + dA^T K
//
// It computes the transposes anew, so that they too are register operands. A gate's gradient is a
// running sum in which each pair of tokens enters twice, with opposite signs. Both entries are
// rounded from the same value, so they cancel.
#include <algorithm>

#include "cuda/backward/sm90/scalar_gates.cuh"
#include "cuda/backward/sm90/scalar_producer.cuh"
#include "cuda/ops/l2_norm.cuh"

namespace deltarule::detail::gpu::backward::sm90 {
namespace {

constexpr int kComputeRegisters = 224;
constexpr int kProducerRegisters = 56;
// Both warpgroups are done with q and k, whose place their gradients take.
constexpr int kKeysReadBarrier = 1;

using Total = Left<1>[kTileBlocks];  // over an item's units so far

enum Role : uint8_t { kQuery, kErase, kKey };

// The three roles share one copy of the code, which then fits the instruction cache.
class ChunkGradients {
 public:
  __device__ __forceinline__ ChunkGradients(const Work& work, StretchMemory& memory, int warp)
      : work_(work), memory_(memory), chunk_(warp / kChunkBlocks), row_(warp % kChunkBlocks) {}

  __device__ __forceinline__ void run() {
    uint32_t item = 0;
    for_each_item(work_, [&](const Item& place) {
      Total d_query = {};
      Total d_key = {};
      own_attention_ = {};
#pragma unroll 1
      for (int left = work_.plan.item_units; left > 0; --left, ++phase_) {
        take_unit(item, place.second_rows > 0, left == 1, d_query, d_key);
      }
      ptx::sync_threads(kKeysReadBarrier, 2 * kGroupThreads);
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        memory_.query[chunk_].block(row_, block).place.store(d_query[block]);
        memory_.key[chunk_].block(row_, block).place.store(d_key[block]);
      }
      ptx::fence_async_proxy();
      memory_.key_barriers.empty.arrive();
      ++item;
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int token_of(int element) const {
    return row_ * kBlock + own_row(element);
  }
  [[nodiscard]] __device__ __forceinline__ const TokenScales& scales() const {
    return memory_.scales[chunk_];
  }
  [[nodiscard]] __device__ __forceinline__ float chunk_log2_decay(int chunk) const {
    return memory_.scales[chunk].log2_decay[kChunk - 1];
  }

  __device__ __forceinline__ void take_unit(uint32_t item, bool has_two_chunks, bool last,
                                            Total& d_query, Total& d_key) {
    running_ = {};
    PerRow leaving;
#pragma unroll 1
    for (int role = kQuery; role <= kKey; ++role) {
      ChannelSums sums;
      read_state(role, sums);
      if (role == kKey) {
        leaving = dot(sums, memory_.key[chunk_]);
      }
      // Bit 0 of a term picks the other chunk, and bit 1 picks dA.
      const int step = has_two_chunks && chunk_ == (role == kKey ? 0 : 1) ? 1 : 2;
      const int end = role == kQuery ? 2 : 4;
#pragma unroll 1
      for (int term = role == kErase ? 2 : 0; term < end; term += step) {
        const int other = chunk_ ^ (term & 1);
        Left<1> pairs[kChunkBlocks], lost[kChunkBlocks];
        form_pairs(role != kKey, term >= 2, other, pairs, lost);
        if (role == kKey && term + step == end) {
          memory_.update_barriers.empty.arrive();
        }
        if (role == kKey && term + step == 2) {
          memory_.d_out_barriers.empty.arrive();
        }
        memory_.key_barriers.full.wait(item);
        const ChunkTile rows = role == kKey && term < 2 ? memory_.query[other] : memory_.key[other];
        pin(pairs);
        pin(lost);
        pin(sums);
        ptx::wgmma_fence();
        issue_gemm_nn(sums, pairs, rows);  // += dP K, dA K, dP^T Q or dA^T K
        finish_products(sums);
        if (term >= 2 || work_.rate_cancels) {
          ptx::wgmma_fence();
          issue_gemm_nn(sums, lost, rows);  // and the same with the second plane
          finish_products(sums);
        }
      }
      memory_.query_full.wait(item);
      settle(role, last && role != kErase, sums, d_query, d_key);
    }
    share_dots(warp_sum(leaving.at[0] + leaving.at[1]));
  }

  // dP or dA, or its transpose: this chunk's tokens against those of chunk `other`. `lost` is what
  // rounding took. As far as keys are alike, the entries cancel in the gate's gradient: dA's in
  // each token's, and dP's in the sum that is a_log's.
  __device__ __forceinline__ void form_pairs(bool as_later, bool erases, int other,
                                             Left<1> (&pairs)[kChunkBlocks],
                                             Left<1> (&lost)[kChunkBlocks]) {
    StretchTiles& later = erases ? memory_.d_value : memory_.d_out;
    const ChunkTile rows = as_later ? later[chunk_] : memory_.update[chunk_];
    const ChunkTile columns = as_later ? memory_.update[other] : later[other];
    TokenSums sums;
    issue_pairs(sums, rows, columns);  // dO U^T or dv U^T, or its transpose

    const bool own = other == chunk_;
    const float sign = as_later ? 1.0F : -1.0F;
    const uint32_t ordered = !own ? ~0U : as_later ? later_pairs(row_, 0) : ~later_pairs(row_, 1);
    const TokenScales& theirs = memory_.scales[other];
    const float* row_norms = as_later && !erases ? scales().query_norm : scales().key_norm;
    const float* column_norms = as_later || erases ? theirs.key_norm : theirs.query_norm;
    PerRow log2_decay, norm;
#pragma unroll
    for (int element = 0; element < 4; element += 2) {
      const int token = token_of(element);
      log2_decay.of(element) =
          sign * scales().log2_decay[token] + (own ? 0.0F : chunk_log2_decay(0));
      norm.of(element) = erases ? -row_norms[token] : row_norms[token];
    }
    finish_products(sums);
    if (as_later && own) {
      const PerRow diagonal = diagonal_of(sums, row_);
      written_ = diagonal;  // dA comes second
#pragma unroll
      for (int element = 0; element < 4 && !erases; element += 2) {
        own_attention_.of(element) +=
            diagonal.at[element / 2] * norm.of(element) * column_norms[token_of(element)];
      }
    }

#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Block their_decay = by_columns(theirs.log2_decay + block * kBlock);
      Block part = scale_columns(sums.block(block), column_norms + block * kBlock);
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const float decay = ptx::exp2(log2_decay.of(element) - sign * their_decay[element]);
        const float weighed = part[element] * norm.of(element) * decay;
        part[element] = (ordered >> (8 * block + element) & 1U) != 0 ? weighed : 0.0F;
      }
      pairs[block] = narrow<1>(part);
      lost[block] = narrow<1>(part + -widen(pairs[block]));
    }
  }

  // The first term of a role's sum: dO S^T, dv S^T or U dS^T, with its decay.
  __device__ __forceinline__ void read_state(int role, ChannelSums& sums) const {
    const ChunkTile rows = role == kQuery   ? memory_.d_out[chunk_]
                           : role == kErase ? memory_.d_value[chunk_]
                                            : memory_.update[chunk_];
    const uint32_t state = ptx::shared_address(role == kKey ? memory_.adjoint : memory_.state);
    FullEmpty& barriers = role == kKey ? memory_.adjoint_barriers : memory_.state_barriers;
    barriers.full.wait(phase_);
    (role == kQuery ? memory_.d_out_barriers.full : memory_.d_value_full).wait(phase_);
    pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      ptx::wgmma_64x128<Bf16>(sums.entries, rows.columns(block),
                              ptx::BlockRow{state + block * kTileBlocks * kBlockBytes}, block > 0);
    }
    ptx::wgmma_commit();
    memory_.update_barriers.full.wait(phase_);
    const float other = chunk_ == (role == kKey ? 0 : 1) ? chunk_log2_decay(chunk_ ^ 1) : 0.0F;
    const float* norms = role == kQuery ? scales().query_norm : scales().key_norm;
    PerRow factors;
#pragma unroll
    for (int element = 0; element < 4; element += 2) {
      const float from_start = scales().log2_decay[token_of(element)];
      const float within = role == kKey ? chunk_log2_decay(chunk_) - from_start : from_start;
      const float factor = norms[token_of(element)] * ptx::exp2(within + other);
      factors.of(element) = role == kErase ? -factor : factor;
    }
    await_products(sums);
    if (role != kQuery) {
      barriers.empty.arrive();
    }
    for_elements(
        [&](int block, int element) { sums.block(block)[element] *= factors.of(element); });
  }

  template <typename Body>
  static __device__ __forceinline__ void for_elements(const Body& body) {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        body(block, element);
      }
    }
  }

  // Calls body(element, a sum, the tile's entry in its place).
  template <typename Body>
  __device__ __forceinline__ void beside(ChannelSums& sums, const ChunkTile& tile,
                                         const Body& body) const {
    Block entries;
    for_elements([&](int block, int element) {
      if (element == 0) {
        entries = widen(left(tile.block(row_, block)));
      }
      body(element, sums.block(block)[element], entries[element]);
    });
  }

  // This lane's part of each row's dot product.
  __device__ __forceinline__ PerRow dot(ChannelSums& sums, const ChunkTile& tile) const {
    PerRow parts[2];
    beside(sums, tile,
           [&](int element, float sum, float x) { parts[element % 2].of(element) += sum * x; });
    return {{parts[0].at[0] + parts[1].at[0], parts[0].at[1] + parts[1].at[1]}};
  }

  // Adds `sums` to its gradient. The last time, it adds each token's pair with itself, on which no
  // gate depends. What lies along the row, which the norm hides from the loss, goes before any
  // rounding.
  // The two totals change places whenever the next role has the other one.
  __device__ __forceinline__ void settle(int role, bool last, ChannelSums& sums, Total& current,
                                         Total& waiting) {
    const ChunkTile own = role == kQuery ? memory_.query[chunk_] : memory_.key[chunk_];
    const PerRow along_row = dot(sums, own);
    running_.at[0] += role == kKey ? -along_row.at[0] : along_row.at[0];
    running_.at[1] += role == kKey ? -along_row.at[1] : along_row.at[1];

    if (last) {
      PerRow factors = own_attention_.summed();
      beside(sums, role == kQuery ? memory_.key[chunk_] : memory_.query[chunk_],
             [&](int element, float& sum, float x) { sum += factors.of(element) * x; });
    }
    if (work_.problem.l2_norm) {
      PerRow along, squares;
      beside(sums, own, [&](int element, float sum, float x) {
        along.of(element) += sum * x;
        squares.of(element) += x * x;
      });
      along = along.summed();
      squares = squares.summed();
      along.at[0] *= ptx::reciprocal(squared_norm(squares.at[0]));
      along.at[1] *= ptx::reciprocal(squared_norm(squares.at[1]));
      beside(sums, own, [&](int element, float& sum, float x) { sum -= along.of(element) * x; });
    }
    for_elements([&](int block, int element) {
      sums.block(block)[element] += widen(current[block])[element];
    });
    if (role == kErase) {
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        current[block] = narrow<1>(sums.block(block));
      }
    } else {
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        current[block] = waiting[block];
        waiting[block] = narrow<1>(sums.block(block));
      }
    }
  }

  __device__ __forceinline__ void share_dots(float leaving) {
    PerRow running = running_.summed();
    PerRow written = written_.summed();
    memory_.dots_barriers.wait_empty(phase_);
    if (own_column(0) == 0) {
#pragma unroll
      for (const int element : {0, 2}) {
        memory_.running[chunk_ * kChunk + token_of(element)] = running.of(element);
        memory_.written[chunk_ * kChunk + token_of(element)] = written.of(element);
      }
      memory_.leaving[chunk_ * kChunkBlocks + row_] = leaving;
    }
    memory_.dots_barriers.full.arrive();
  }

  const Work& work_;
  StretchMemory& memory_;
  int chunk_, row_;
  uint32_t phase_ = 0;
  PerRow running_, written_, own_attention_;  // this lane's parts
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    scalar_gradients(const __grid_constant__ StretchMaps maps, const __grid_constant__ Work work) {
  auto& memory = *reinterpret_cast<StretchMemory*>(ptx::dynamic_shared());
  if (thread_index() == 0) {
    constexpr int kProductThreads = 32 * kProductWarps;
    constexpr int kStateReaders = kProductThreads + 32 * kDotWarps;
    memory.key_barriers.init(kProductThreads);
    memory.d_out_barriers.init(kProductThreads);
    memory.update_barriers.init(kProductThreads);
    memory.state_barriers.init(kStateReaders);
    memory.adjoint_barriers.init(kStateReaders);
    memory.query_full.init(1);
    memory.d_value_full.init(1);
    memory.dots_barriers.init(32, kStateReaders);
    ptx::fence_async_proxy();
  }
  __syncthreads();  // the buffers' barriers are ready
  ptx::wait_for_prior_grid();
  const int warp = uniform(warp_index());
  if (const int role = warp - kProductWarps; role < 0) {
    ptx::set_register_limit<kLaunchRegisters, kComputeRegisters>();
    ChunkGradients(work, memory, warp).run();
  } else {
    ptx::set_register_limit<kLaunchRegisters, kProducerRegisters>();
    if (role == 0) {
      write_gates(work, memory);
    } else if (role >= 2) {
      share_state_dots(work, memory, role - 2);
    } else if (ptx::elect_one()) {
      StretchProducer(maps, work, memory).run();
    }
  }
}

}  // namespace

Status launch_scalar_gradients(const Work& work, const Queue& queue) {
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  StretchMaps maps{};
  DELTARULE_TRY(maps.tiles[kQueryTile].describe(problem, plan.query, problem.qk_heads));
  DELTARULE_TRY(maps.tiles[kKeyTile].describe(problem, plan.key, problem.qk_heads));
  DELTARULE_TRY(maps.tiles[kDOutTile].describe(problem, plan.d_out, problem.value_heads));
  DELTARULE_TRY(maps.tiles[kUpdateTile].describe(problem, plan.update, problem.value_heads));
  DELTARULE_TRY(maps.tiles[kDValueTile].describe(problem, plan.d_residual, problem.value_heads));
  DELTARULE_TRY(maps.gradients[kQueryTile].describe(
      problem, rows_in_place(work.gradients.q, problem.key_dim), problem.qk_heads));
  DELTARULE_TRY(maps.gradients[kKeyTile].describe(
      problem, rows_in_place(work.gradients.k, problem.key_dim), problem.qk_heads));
  const int64_t items = plan.chunk_slots / kStretchChunks * problem.qk_heads;
  const Grid grid{.blocks = dim3(std::min<int64_t>(items, queue.chip.multiprocessors)),
                  .threads = kBlockThreads,
                  .shared_bytes = sizeof(StretchMemory),
                  .overlaps_prior = true};
  return gpu::launch(scalar_gradients, grid, queue, maps, work);
}

}  // namespace deltarule::detail::gpu::backward::sm90
