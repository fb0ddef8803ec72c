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

using Tokens = Sums<kChunkBlocks>;

// With kChannelBeta, the rows called dv are dR, and beta goes into the erasing key instead.
template <bool kChannelBeta>
class ChannelSums {
 public:
  __device__ __forceinline__ ChannelSums(ChannelMemory& memory, int warp)
      : memory_(memory), warp_(warp) {}

  // The first warpgroup forms dO U^T, and the second dv U^T.
  __device__ __forceinline__ void share_pairs(const Work& work, const ChannelUnit& unit) const {
    const int group = warp_ / kChunkBlocks;
    const int row = warp_ % kChunkBlocks;
    Tokens sums;
    start_pairs(sums, (&memory_.d_out)[group].panels(), memory_.update.panels());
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
        sums[block][element] =
            (ordered >> (8 * block + element) & 1U) != 0 ? sums[block][element] : 0.0F;
      }
      if (block <= row) {
        Packed<1>{memory_.pairs[group]}.block(row, block).place.store(narrow<1>(sums[block]));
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
    Block product;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const uint32_t(&quarters)[4] = adjoint[block].quarters[0];
      add_product(product, state[block],
                  Right<1>{{{quarters[0], quarters[2], quarters[1], quarters[3]}}});
    }
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      carried_.of(element) += own_row(element) == own_column(element) ? product[element] : 0.0F;
    }
    const auto multiply = [](Tokens& sums, const Left<1>(&left)[kTileBlocks],
                             const ChunkTile& rows) {
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        ptx::wgmma_64x64<Bf16>(sums.at, left[block].quarters[0], rows.panels().columns(block),
                               block > 0);
      }
    };
    query_.pin();
    erase_.pin();
    key_.pin();
    ptx::wgmma_fence();
    multiply(query_, state, memory_.d_out);
    multiply(erase_, state, memory_.d_value);
    multiply(key_, adjoint, memory_.update);
    finish_products(query_, erase_, key_);
  }

  __device__ __forceinline__ void find_gradients() {
    const PerRow past_end = find_references();
    take_as_later();
    take_as_earlier(past_end);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float& decay(int token, int element) const {
    return memory_.decays[token][warp_ * kBlock + own_row(element)];
  }
  [[nodiscard]] __device__ __forceinline__ Block load(const ChunkTile& tile, int block) const {
    return widen(left(tile.panels().block(block, warp_).transposed()));
  }
  __device__ __forceinline__ void store(ChunkTile& tile, int block, const Block& values) const {
    tile.panels().block(block, warp_).place.store<true>(narrow<1>(values));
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
  __device__ __forceinline__ void take_as_later() {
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
      const Block as_query = complete(query_[block], {memory_.pairs[0]});
      const Block as_erase = complete(erase_[block], {memory_.pairs[1]});
      sweep.pass(keys, block);
      sweep.leave(block);

      const Block decays = from_reference(block, 1);
      const Block query_norm = by_columns(memory_.query_norm + block * kBlock);
      const Block own = by_columns(memory_.own_attention + block * kBlock);
      const Block query = load(memory_.query, block) * query_norm;
      Block erase_gate = -decays;
      if constexpr (kChannelBeta) {
        const Block d_beta = erase_gate * as_erase * key;
        erase_gate = erase_gate * load(memory_.beta, block);
        store(memory_.beta, block, d_beta);
      }
      queries_[block] = narrow<1>(query * decays);
      erases_[block] = narrow<1>(key * erase_gate);
      query_[block] = widen(queries_[block]) * as_query + widen(erases_[block]) * as_erase;
      erase_[block] = erase_gate * as_erase + own * query;
      store(memory_.query, block, (decays * as_query + own * key) * query_norm);
    }
  }

  __device__ __forceinline__ void take_as_earlier(PerRow past_end) {
    BlockSweep<false> sweep(halves_, past_end);
    PerRow across;  // from the pairs that reach past the chunk's end
    PerRow second_half;
#pragma unroll
    for (int step = 0; step < kChunkBlocks; ++step) {
      const int block = sweep.block_at(step);
      const Block decays = from_reference(block, -1);
      const Block key = widen(narrow<1>(unit_keys(block) * decays));
      Block sum = sweep.to_edge(key_[block]);
      const Block leaving = sweep.to_references(sum, step);
      sweep.add_passed(sum, queries_, {memory_.pairs[0]}, step);
      sweep.add_passed(sum, erases_, {memory_.pairs[1]}, step);
      sum = sweep.to_references(sum, step);
      sweep.add_own(sum, queries_, {memory_.pairs[0]}, step);
      sweep.add_own(sum, erases_, {memory_.pairs[1]}, step);
      sweep.pass(queries_, step);
      sweep.pass(erases_, step);
      sweep.leave(step);

      store(memory_.key, block,
            scale_columns(erase_[block] + decays * sum, memory_.key_norm + block * kBlock));
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        const float running = query_[block][element] - key[element] * sum[element];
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
  Tokens query_, erase_, key_;
  PerRow carried_;  // this lane's part of S . dS
  HalfDecays halves_;
  float starts_[kSubchunks][2];  // the log2 decay from a subchunk's reference point to its start
  Left<1> queries_[kChunkBlocks], erases_[kChunkBlocks];  // decayed
};

template <bool kChannelBeta, typename Gate>
__global__ void __launch_bounds__(kChannelThreads, 1)
    channel_gradients(const __grid_constant__ ChannelMaps maps, const __grid_constant__ Work work) {
  constexpr int kKeyTiles = kChannelBeta ? 3 : 2;
  auto& memory = *reinterpret_cast<ChannelMemory*>(ptx::dynamic_shared());
  const int warp = warp_index();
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
    __syncthreads();
    if (warp == 0 && ptx::elect_one()) {
      load_keys(maps, work, unit, kKeyTiles, memory);
    }
    const ChannelUnit next(work, unit.record + gridDim.x);
    ChannelSums<kChannelBeta> sums(memory, warp);
    memory.rows_full.wait(phase);
    sums.share_pairs(work, unit);
    sums.read_states();
    gate.share_decays(raw, memory);
    __syncthreads();
    if (warp == kChunkBlocks && next.chunk.rows != 0 && ptx::elect_one()) {
      load_rows(maps, work, next, kKeyTiles, memory);
    }
    GateColumn<Gate>(work, next).prefetch();
    memory.keys_full.wait(phase);
    sums.find_gradients();
    __syncthreads();
    write_key_gradients(work, unit, kKeyTiles, memory);
    gate.write_gradient(memory);
    unit = next;
  }
}

template <bool kChannelBeta>
auto kernel_for(const TokenView& gate) {
  return gate.dtype == DELTARULE_F32 ? channel_gradients<kChannelBeta, float>
                                     : channel_gradients<kChannelBeta, Bf16>;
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
      .shared_bytes = sizeof(ChannelMemory)};
  return gpu::launch(
      problem.beta.per_channel ? kernel_for<true>(problem.g) : kernel_for<false>(problem.g), grid,
      queue, maps, work);
}

}  // namespace deltarule::detail::gpu::backward::sm90
