// Hopper's gradients for per-channel gates. Every sum is transposed, so that a warp has 16 key
// channels of all the chunk's tokens, and a channel's decays stay within four lanes:
//
//     as a query:        S dO^T  + K^T dP^T
//     as an erasing key: S dv^T  + K^T dA^T
//     as a written key:  dS U^T  + Q^T dP + E^T dA
//
// A gate's gradient is a running sum in which each pair of tokens enters twice, with opposite
// signs. Both entries use the same rounded operands, so they cancel to fp32's precision.
#include <algorithm>

#include "cuda/backward/sm90/channel_moves.cuh"

namespace deltarule::detail::gpu::backward::sm90 {
namespace {

// A lane hands half of its first 2 kKept sums to another lane, and adds that one's to the rest.
template <int kKept, int kCount>
__device__ __forceinline__ void halve(float (&sums)[kCount]) {
  const bool keeps_later = (lane_index() & 2 * kKept) != 0;
#pragma unroll
  for (int column = 0; column < kKept; ++column) {
    const float earlier = sums[column];
    const float later = sums[column + kKept];
    sums[column] = (keeps_later ? later : earlier) +
                   __shfl_xor_sync(kFullWarp, keeps_later ? earlier : later, 2 * kKept);
  }
}

// Sums each token's column over the whole block. A lane gets those of tokens 2 lane and 2 lane + 1.
__device__ __forceinline__ float2 sum_channels(const TokenSums& matrix,
                                               float2 (&shared)[kChannelThreads]) {
  constexpr int kOwnColumns = TokenSums::kEntries / 2;
  float sums[kOwnColumns];
#pragma unroll
  for (int column = 0; column < kOwnColumns; ++column) {
    sums[column] = matrix[column / 2 * 4 + column % 2] + matrix[column / 2 * 4 + column % 2 + 2];
  }
  halve<8>(sums);
  halve<4>(sums);
  halve<2>(sums);
  shared[thread_index()] = {sums[0], sums[1]};
  __syncthreads();  // every warp's sums are stored
  float2 total{};
#pragma unroll
  for (int warp = 0; warp < kChannelThreads / 32; ++warp) {
    const float2 part = shared[32 * warp + lane_index()];
    total = {total.x + part.x, total.y + part.y};
  }
  return total;
}

// What q and k are: bf16, with or without the L2 norm to apply, or a layer's unit vectors in fp16.
enum class Keys : uint8_t { kPlain, kNormalised, kUnit };

// With kChannelBeta, the rows called dv are dR, and beta goes into the erasing key instead.
template <bool kChannelBeta, Keys kKeys>
class ChunkGradients {
  static constexpr bool kL2Norm = kKeys == Keys::kNormalised;
  using Key = std::conditional_t<kKeys == Keys::kUnit, Half, Bf16>;

 public:
  __device__ __forceinline__ ChunkGradients(ChannelMemory& memory, int warp)
      : memory_(memory), warp_(warp) {}

  // The first warpgroup forms dO U^T, and the second dv U^T.
  __device__ __forceinline__ void share_pairs(const Work& work, const ChannelUnit& unit) const {
    const int group = warp_ / kChunkBlocks;
    const int row = warp_ % kChunkBlocks;
    TokenSums sums;
    issue_pairs(sums, (&memory_.d_out)[group].tile(), memory_.update.tile());
    const int token = row * kBlock + own_row(lane_index() % 2 * 2);
    const float beta = work.plan.gates[unit.record].beta[token];
    finish_products(sums);

    const PerRow diagonal = diagonal_of(sums, row).summed();
    const float own = lane_index() % 2 == 0 ? diagonal.at[0] : diagonal.at[1];
    const TokenView& d_beta = work.gradients.beta;
    if (group == 0 && lane_index() % 4 < 2) {
      memory_.own_attention[token] = own;
    } else if (!kChannelBeta && lane_index() % 4 < 2 && d_beta.present() &&
               token < unit.chunk.rows) {
      store_gate_gradient(d_beta, unit.offset(d_beta, token),
                          beta_gradient(work.problem, own, beta));
    }
    const uint32_t ordered = later_pairs(row, 0);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        sums.block(block)[element] =
            (ordered >> (8 * block + element) & 1U) != 0 ? sums.block(block)[element] : 0.0F;
      }
      if (block <= row) {
        Packed<1>{memory_.pairs[group]}.block(row, block).place.store(narrow<1>(sums.block(block)));
      }
    }
  }

  __device__ __forceinline__ void read_states() {
    Left<1> state[kTileBlocks], adjoint[kTileBlocks];
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      state[block] = Packed<1>{memory_.state}.block(block * kTileBlocks + warp_).transposed();
      adjoint[block] = Packed<1>{memory_.adjoint}.block(block * kTileBlocks + warp_).transposed();
    }
    Block product;  // S dS^T, for its diagonal
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      add_product(product, state[block], transposed(adjoint[block]));
    }
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      carried_.of(element) += own_row(element) == own_column(element) ? product[element] : 0.0F;
    }
    pin(query_);
    pin(erase_);
    pin(key_);
    ptx::wgmma_fence();
    issue_gemm_nt(query_, state, memory_.d_out.tile());    // S dO^T
    issue_gemm_nt(erase_, state, memory_.d_value.tile());  // S dv^T
    issue_gemm_nt(key_, adjoint, memory_.update.tile());   // dS U^T
    finish_products(query_, erase_, key_);
  }

  __device__ __forceinline__ void find_gradients(const Problem& problem) {
    const PerRow past_end = find_references();
    TokenSums d_query;
    take_as_later(d_query);
    if constexpr (kL2Norm) {
      __syncwarp();  // or the compiler would keep what is parked in registers too
#pragma unroll
      for (int entry = 0; entry < kParkedEntries; ++entry) {
        d_query[entry] = memory_.parked[entry][thread_index()];
      }
      project(problem, false, d_query);
    }
    take_as_earlier(past_end);
    if constexpr (kL2Norm) {
      project(problem, true, key_);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float& decay(int token, int element) const {
    return memory_.decays[token][warp_ * kBlock + own_row(element)];
  }
  template <typename Element = Key>
  [[nodiscard]] __device__ __forceinline__ Block load(TileMemory& tile, int block) const {
    const Left<1> bits = tile.tile().block(block, warp_).transposed();
    Block values;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float2 pair = unpack<Element>(bits[quarter]);
      values[2 * quarter] = pair.x;
      values[2 * quarter + 1] = pair.y;
    }
    return values;
  }
  __device__ __forceinline__ void store(TileMemory& tile, int block, const Block& values) const {
    tile.tile().block(block, warp_).place.store<true>(narrow<1>(values));
  }

  // Puts dq or dk in the place of its input, less what lies along that row, which the norm hides
  // from the loss. That may be nearly all of it, so nothing has been rounded yet.
  __device__ __forceinline__ void project(const Problem& problem, bool of_keys,
                                          TokenSums& gradient) const {
    TileMemory& tile = of_keys ? memory_.key : memory_.query;
    TokenSums products;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      products.block(block) = gradient.block(block) * load(tile, block);
    }
    const float2 along = sum_channels(products, memory_.along[of_keys ? 1 : 0]);
    const auto scale = static_cast<float>(problem.scale);
    const float unscale = of_keys || scale == 0 ? 1.0F : ptx::reciprocal(scale);
    const float* norms = (of_keys ? memory_.key_norm : memory_.query_norm) + 2 * lane_index();
    const float parts[2] = {along.x * (norms[0] * unscale) * (norms[0] * unscale),
                            along.y * (norms[1] * unscale) * (norms[1] * unscale)};
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Block x = load(tile, block);
#pragma unroll
      for (const int element : {0, 1, 4, 5}) {
        const float part =
            __shfl_sync(kFullWarp, parts[element % 2], (block * kBlock + own_column(element)) / 2);
        gradient.block(block)[element] -= part * x[element];
        gradient.block(block)[element + 2] -= part * x[element + 2];
      }
      store(tile, block, gradient.block(block));
    }
  }

  // Returns the decay from the last subchunk's power of two to the chunk's true end.
  __device__ __forceinline__ PerRow find_references() {
    PerRow rest;
#pragma unroll
    for (int subchunk = 0; subchunk < kSubchunks; ++subchunk) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float to_end = rest.at[row] + decay(subchunk * kSubchunk + kSubchunk - 1, 2 * row);
        const float half = rintf(0.5F * to_end);
        halves_[subchunk][row] = ptx::exp2(half);
        starts_[subchunk][row] = rest.at[row] - half;
        rest.at[row] = to_end - 2.0F * half;
      }
    }
    __syncwarp();
    return {{ptx::exp2(rest.at[0]), ptx::exp2(rest.at[1])}};
  }

  [[nodiscard]] __device__ __forceinline__ Block unit_keys(int block) const {
    return scale_columns(load(memory_.key, block), memory_.key_norm + block * kBlock);
  }
  // The decay from each token's reference point to it, or with `sign` -1, back.
  [[nodiscard]] __device__ __forceinline__ Block from_reference(int block, float sign) const {
    Block factors;
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      const float within = decay(block * kBlock + own_column(element), element);
      factors[element] =
          ptx::exp2(sign * (starts_[2 * block + element / 4][element / 2 % 2] + within));
    }
    return factors;
  }

  // Leaves its part of the running log decay's gradient in `query_`, and of dk in `erase_`.
  __device__ __forceinline__ void take_as_later(TokenSums& d_query) {
    BlockSweep<true> sweep(halves_, {{1, 1}});
    Left<1> keys[kChunkBlocks];
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Block key = unit_keys(block);
      keys[block] = narrow<1>(key * from_reference(block, -1));
      const auto complete = [&](const Block& with_state, const Packed<1>& matrix) {
        Block sum = sweep.to_edge(with_state);
        sweep.add_passed(sum, keys, matrix, block);
        sum = sweep.to_references(sum, block);
        sweep.add_own(sum, keys, matrix, block);
        return sum;
      };
      const Block as_query = complete(query_.block(block), {memory_.pairs[0]});  // += K^T dP^T
      const Block as_erase = complete(erase_.block(block), {memory_.pairs[1]});  // += K^T dA^T
      sweep.pass(keys, block);
      sweep.leave(block);

      const Block decays = from_reference(block, 1);
      const Block query_norm = by_columns(memory_.query_norm + block * kBlock);
      const Block own = by_columns(memory_.own_attention + block * kBlock);
      const Block query = load(memory_.query, block) * query_norm;
      Block erase_gate = -decays;
      if constexpr (kChannelBeta) {
        const Block d_beta = erase_gate * as_erase * key;
        erase_gate = erase_gate * load<Bf16>(memory_.beta, block);
        store(memory_.beta, block, d_beta);
      }
      queries_[block] = narrow<1>(query * decays);
      erases_[block] = narrow<1>(key * erase_gate);
      query_.block(block) = widen(queries_[block]) * as_query + widen(erases_[block]) * as_erase;
      erase_.block(block) = erase_gate * as_erase + own * query;
      d_query.block(block) = (decays * as_query + own * key) * query_norm;
      if constexpr (kL2Norm) {
#pragma unroll
        for (int entry = 8 * block; entry < min(8 * block + 8, kParkedEntries); ++entry) {
          memory_.parked[entry][thread_index()] = d_query[entry];
        }
      } else {
        store(memory_.query, block, d_query.block(block));
      }
    }
  }

  // Leaves dk in `key_`.
  __device__ __forceinline__ void take_as_earlier(PerRow past_end) {
    BlockSweep<false> sweep(halves_, past_end);
    PerRow across;  // from the pairs that reach past the chunk's end
    PerRow second_half;
#pragma unroll
    for (int step = 0; step < kChunkBlocks; ++step) {
      const int block = sweep.block_at(step);
      const Block decays = from_reference(block, -1);
      const Block key = widen(narrow<1>(unit_keys(block) * decays));
      Block sum = sweep.to_edge(key_.block(block));
      const Block leaving = sweep.to_references(sum, step);
      sweep.add_passed(sum, queries_, {memory_.pairs[0]}, step);  // += Q^T dP
      sweep.add_passed(sum, erases_, {memory_.pairs[1]}, step);   // += E^T dA
      sum = sweep.to_references(sum, step);
      sweep.add_own(sum, queries_, {memory_.pairs[0]}, step);
      sweep.add_own(sum, erases_, {memory_.pairs[1]}, step);
      sweep.pass(queries_, step);
      sweep.pass(erases_, step);
      sweep.leave(step);

      key_.block(block) =
          scale_columns(erase_.block(block) + decays * sum, memory_.key_norm + block * kBlock);
      if constexpr (!kL2Norm) {
        store(memory_.key, block, key_.block(block));
      }
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const float running = query_.block(block)[element] - key[element] * sum[element];
        decay(block * kBlock + own_column(element), element) = running;
        across.of(element) += key[element] * leaving[element];
        second_half.of(element) += block >= kChunkBlocks / 2 ? running : 0.0F;
      }
    }
    across.at[0] += carried_.at[0] * sweep.reach().at[0];
    across.at[1] += carried_.at[1] * sweep.reach().at[1];
    across = across.summed();
    second_half = second_half.summed();
    if (own_column(0) == 0) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int channel = warp_ * kBlock + own_row(2 * row);
        memory_.after_half[0][channel] = across.at[row] + second_half.at[row];
        memory_.after_half[1][channel] = across.at[row];
      }
    }
  }

  ChannelMemory& memory_;
  int warp_;
  TokenSums query_, erase_, key_;
  PerRow carried_;  // this lane's part of S . dS
  HalfDecays halves_;
  float starts_[kSubchunks][2];  // the log2 decay from a subchunk's reference point to its start
  Left<1> queries_[kChunkBlocks], erases_[kChunkBlocks];  // decayed
};

template <bool kChannelBeta, Keys kKeys, typename Gate>
__global__ void __launch_bounds__(kChannelThreads, 1)
    channel_gradients(const __grid_constant__ ChannelMaps maps, const __grid_constant__ Work work) {
  constexpr int kKeyTiles = kChannelBeta ? 3 : 2;
  auto& memory = *reinterpret_cast<ChannelMemory*>(ptx::dynamic_shared());
  const int warp = uniform(warp_index());
  ptx::wait_for_prior_grid();
  ChannelUnit unit(work, blockIdx.x);
  if (warp == 0 && unit.chunk.rows != 0 && ptx::elect_one()) {
    memory.keys_full.init(1);
    memory.rows_full.init(1);
    ptx::fence_async_proxy();
    load_rows(maps, work, unit, 0, memory);
  }
#pragma unroll 1
  for (uint32_t phase = 0; unit.chunk.rows != 0; ++phase) {
    GateColumn<Gate> gate(work, unit);
    Gate raw[kHalfChunk];
    gate.load(0, raw);
    ptx::fence_async_proxy();
    __syncthreads();  // the last unit's gradients have left the keys' tiles
    if (warp == 0 && ptx::elect_one()) {
      load_keys(maps, work, unit, kKeyTiles, memory);
    }
    const ChannelUnit next(work, unit.record + gridDim.x);
    ChunkGradients<kChannelBeta, kKeys> sums(memory, warp);
    memory.rows_full.wait(phase);
    sums.share_pairs(work, unit);
    sums.read_states();
    gate.share_decays(raw, memory);
    __syncthreads();  // dP, dA and the decays are stored, and the rows' tiles are free
    if (warp == kChunkBlocks && next.chunk.rows != 0 && ptx::elect_one()) {
      load_rows(maps, work, next, kKeyTiles, memory);
    }
    GateColumn<Gate>::prefetch(work, next);
    memory.keys_full.wait(phase);
    sums.find_gradients(work.problem);
    gate.read_parameters();
    gate.reload();
    __syncthreads();  // the gradients are in shared memory
    write_key_gradients(work, unit, kKeyTiles, memory);
    gate.write_gradient(memory);
    unit = next;
  }
}

template <bool kChannelBeta, Keys kKeys>
auto kernel_for(const TokenView& gate) {
  return gate.dtype == DELTARULE_F32 ? channel_gradients<kChannelBeta, kKeys, float>
                                     : channel_gradients<kChannelBeta, kKeys, Bf16>;
}

template <bool kChannelBeta>
auto kernel_for(const Problem& problem) {
  if (problem.q.dtype == DELTARULE_F16) {
    return kernel_for<kChannelBeta, Keys::kUnit>(problem.g);
  }
  return problem.l2_norm ? kernel_for<kChannelBeta, Keys::kNormalised>(problem.g)
                         : kernel_for<kChannelBeta, Keys::kPlain>(problem.g);
}

}  // namespace

Status launch_channel_gradients(const Work& work, const Queue& queue) {
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  const int heads = problem.value_heads;
  ChannelMaps maps{};
  DELTARULE_TRY(maps.keys[0].describe(problem, rows_in_place(problem.q, kTileChannels), heads));
  DELTARULE_TRY(maps.keys[1].describe(problem, rows_in_place(problem.k, kTileChannels), heads));
  if (problem.beta.per_channel) {
    DELTARULE_TRY(
        maps.keys[2].describe(problem, rows_in_place(problem.beta, kTileChannels), heads));
  }
  DELTARULE_TRY(maps.rows[0].describe(problem, plan.d_out, heads));
  DELTARULE_TRY(maps.rows[1].describe(problem, plan.d_residual, heads));
  DELTARULE_TRY(maps.rows[2].describe(problem, plan.update, heads));
  const Grid grid{
      .blocks = dim3(std::min<int64_t>(plan.chunk_slots * heads, queue.chip.multiprocessors)),
      .threads = kChannelThreads,
      .shared_bytes = sizeof(ChannelMemory),
      .overlaps_prior = true};
  return gpu::launch(
      problem.beta.per_channel ? kernel_for<true>(problem) : kernel_for<false>(problem), grid,
      queue, maps, work);
}

}  // namespace deltarule::detail::gpu::backward::sm90
