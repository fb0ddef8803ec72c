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
#pragma unroll 1
    for (int role = kQuery; role <= kKey; ++role) {
      ChannelSums sums;
      TokenSums products;
      issue_state(role, sums);
      memory_.update_barriers.full.wait(phase_);
      issue_term(role, first_term(role), products);
      decay_state(role, sums);
      if (role == kKey) {
        const PerRow parts = dot(sums, memory_.key[chunk_]);
        memory_.leaving[chunk_ * kChunkBlocks + row_] = warp_sum(parts.at[0] + parts.at[1]);
      }
      add_terms(role, item, has_two_chunks, products, sums);
      memory_.query_full.wait(item);
      memory_.dots_barriers.wait_empty(phase_);
      settle(role, last && role != kErase, sums, d_query, d_key);
    }
    memory_.dots_barriers.full.arrive();
  }

  // Bit 0 of a term picks the other chunk, and bit 1 picks dA.
  static __device__ __forceinline__ int first_term(int role) { return role == kErase ? 2 : 0; }

  // dO U^T or dv U^T, or its transpose: this chunk's tokens against those of the term's.
  __device__ __forceinline__ void issue_term(int role, int term, TokenSums& products) const {
    const int other = chunk_ ^ (term & 1);
    StretchTiles& later = term >= 2 ? memory_.d_value : memory_.d_out;
    issue_pairs(products, role != kKey ? later[chunk_] : memory_.update[chunk_],
                role != kKey ? memory_.update[other] : later[other]);
    ptx::wgmma_commit();
  }

  // The first term's `products` are on their way. Each is weighed while the one before is added.
  __device__ __forceinline__ void add_terms(int role, uint32_t item, bool has_two_chunks,
                                            TokenSums& products, ChannelSums& sums) {
    const int step = has_two_chunks && chunk_ == (role == kKey ? 0 : 1) ? 1 : 2;
    const int end = role == kQuery ? 2 : 4;
    // The second plane is what rounding took. As far as keys are alike, the entries cancel in the
    // gate's gradient: dA's in each token's, and dP's in the sum that is a_log's.
    Left<1> planes[2][kChunkBlocks];
    const auto add = [&](int term, int plane) {  // += dP K, dA K, dP^T Q or dA^T K
      const int other = chunk_ ^ (term & 1);
      const ChunkTile rows = role == kKey && term < 2 ? memory_.query[other] : memory_.key[other];
      ptx::wgmma_fence();
      issue_gemm_nn(sums, planes[plane], rows);
    };
    int term = first_term(role);
    await_products(products);
#pragma unroll 1
    for (;; term += step) {
      if (role == kKey && term + step == 2) {
        memory_.d_out_barriers.empty.arrive();
      }
      TokenSums pairs = weigh(role != kKey, term >= 2, chunk_ ^ (term & 1), products);
      pin(pairs);
      if (role == kKey && term + step == end) {
        memory_.update_barriers.empty.arrive();
      }
      await_products(sums);
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block) {
        planes[0][block] = narrow<1>(pairs.block(block));
        planes[1][block] = narrow<1>(pairs.block(block) + -widen(planes[0][block]));
      }
      memory_.key_barriers.full.wait(item);
      pin(planes[0]);
      pin(planes[1]);
      if (term + step == end) {
        break;
      }
      add(term, 0);
      issue_term(role, term + step, products);
      add(term, 1);  // no more, or the weighing would lack registers
      ptx::wgmma_commit();
      await_products<1>(products);
    }
    add(term, 0);
    add(term, 1);
    finish_products(sums);
  }

  // Makes dP or dA of the products, or its transpose.
  __device__ __forceinline__ TokenSums weigh(bool as_later, bool erases, int other,
                                             TokenSums& products) {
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
    if (as_later && own) {
      PerRow diagonal = diagonal_of(products, row_);
#pragma unroll
      for (const int element : {0, 2}) {
        const int token = token_of(element);
        if (!erases) {
          own_attention_.of(element) +=
              diagonal.of(element) * norm.of(element) * column_norms[token];
        } else if (quad_lane() == quad_index() / 2) {
          memory_.written[chunk_ * kChunk + token] = diagonal.of(element);
        }
      }
    }

    TokenSums pairs = scale_columns(products, column_norms);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Block their_decay = by_columns(theirs.log2_decay + block * kBlock);
      Block& part = pairs.block(block);
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const float decay = ptx::exp2(log2_decay.of(element) - sign * their_decay[element]);
        const float weighed = part[element] * norm.of(element) * decay;
        part[element] = (ordered >> (8 * block + element) & 1U) != 0 ? weighed : 0.0F;
      }
    }
    return pairs;
  }

  [[nodiscard]] __device__ __forceinline__ FullEmpty& state_barriers(int role) const {
    return role == kKey ? memory_.adjoint_barriers : memory_.state_barriers;
  }

  // The first part of a role's sum: dO S^T, dv S^T or U dS^T.
  __device__ __forceinline__ void issue_state(int role, ChannelSums& sums) const {
    const ChunkTile rows = role == kQuery   ? memory_.d_out[chunk_]
                           : role == kErase ? memory_.d_value[chunk_]
                                            : memory_.update[chunk_];
    const uint32_t state = ptx::shared_address(role == kKey ? memory_.adjoint : memory_.state);
    state_barriers(role).full.wait(phase_);
    (role == kQuery ? memory_.d_out_barriers.full : memory_.d_value_full).wait(phase_);
    pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      ptx::wgmma_64x128<Bf16>(sums.entries, rows.columns(block),
                              ptx::BlockRow{state + block * kTileBlocks * kBlockBytes}, block > 0);
    }
    ptx::wgmma_commit();
  }

  // Waits for that part, but not for the products after it.
  __device__ __forceinline__ void decay_state(int role, ChannelSums& sums) const {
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
    await_products<1>(sums);
    if (role != kQuery) {
      state_barriers(role).empty.arrive();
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
  __device__ __forceinline__ void settle(int role, bool last, ChannelSums& sums, Total& d_query,
                                         Total& d_key) {
    const ChunkTile own = role == kQuery ? memory_.query[chunk_] : memory_.key[chunk_];
    const PerRow along_row = dot(sums, own).summed();
    if (quad_lane() < 2) {
      float& running = memory_.running[chunk_ * kChunk + token_of(2 * quad_lane())];
      const float part = quad_lane() == 0 ? along_row.at[0] : along_row.at[1];
      running = role == kQuery ? part : running + (role == kKey ? -part : part);
    }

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
    const auto add_to = [&](Total& total) {
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        total[block] = narrow<1>(sums.block(block) + widen(total[block]));
      }
      pin(total);  // or the two calls become one, between 64 selections
    };
    role == kQuery ? add_to(d_query) : add_to(d_key);
  }

  const Work& work_;
  StretchMemory& memory_;
  int chunk_, row_;
  uint32_t phase_ = 0;
  PerRow own_attention_;  // this lane's part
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
