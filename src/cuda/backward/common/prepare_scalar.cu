// For scalar gates: each chunk's gates, its inverse T and its attention P. A block takes one q/k
// head, so that sibling value heads share the Gram matrices; a warp takes 16 rows.
#include "cuda/backward/common/inverse.cuh"
#include "cuda/ops/gate_gradients.cuh"
#include "cuda/ops/l2_norm.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 32 * kChunkBlocks;

template <int kPlanes>
struct Memory {
  static constexpr int kColumns = kPlanes == 1 ? 128 : 64;

  union {
    alignas(16) std::byte tiles[2][tile_bytes(kPlanes, kColumns)];
    InverseMemory inverse[2];
  };
  float query_norm[kChunk];
  float key_norm[kChunk];
  alignas(8) float beta[kChunkBlocks][kChunk];  // of as many siblings as there are warps
  alignas(8) float log2_decay[kChunkBlocks][kChunk];
};

struct GramRow {
  Block key_key[kChunkBlocks];
  Block query_key[kChunkBlocks];
};

template <int kPlanes>
__device__ __forceinline__ GramRow gram_row(const Work& work, const ChunkHead& place, int row,
                                            Memory<kPlanes>& memory) {
  constexpr int kColumns = Memory<kPlanes>::kColumns;
  const Tile<kPlanes> queries{memory.tiles[0], kColumns};
  const Tile<kPlanes> keys{memory.tiles[1], kColumns};
  const Copiers copiers{thread_index(), kThreads};
  GramRow gram;
  Block query_query, own_key_key;
  for (int first = 0; first < work.problem.key_dim; first += kColumns) {
    RowWindow<kPlanes>::of(work.plan.query, place.chunk, place.head, first).fetch(queries, copiers);
    RowWindow<kPlanes>::of(work.plan.key, place.chunk, place.head, first).fetch(keys, copiers);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    __syncthreads();  // the tiles are loaded
#pragma unroll 2
    for (int depth = 0; depth < kColumns / kBlock; ++depth) {
      const Left<kPlanes> query = queries.block(row, depth);
      const Left<kPlanes> key = keys.block(row, depth);
      if (work.problem.l2_norm) {  // the diagonals of Q Q^T and K K^T
        add_product(query_query, query, right(queries.block(row, depth).transposed()));
        add_product(own_key_key, key, right(keys.block(row, depth).transposed()));
      }
#pragma unroll
      for (int column = 0; column < kChunkBlocks; ++column) {
        if (column <= row) {
          const Right<kPlanes> earlier = keys.block(column, depth).transposed();
          add_product(gram.key_key[column], key, earlier);      // K K^T
          add_product(gram.query_key[column], query, earlier);  // Q K^T
        }
      }
    }
    __syncthreads();  // and read
  }
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    if (own_row(element) == own_column(element)) {
      const int token = row * kBlock + own_row(element);
      memory.query_norm[token] =
          static_cast<float>(work.problem.scale) * l2_factor(work.problem, query_query[element]);
      memory.key_norm[token] = l2_factor(work.problem, own_key_key[element]);
    }
  }
  return gram;
}

// By one warp, two neighbouring tokens to a lane.
template <int kPlanes>
__device__ __forceinline__ void activate_gates(const Work& work, const ChunkHead& place, int head,
                                               int entry, Memory<kPlanes>& memory) {
  const Problem& problem = work.problem;
  const int64_t record = record_of(work, place.slot, head);
  TokenGates& gates = work.plan.gates[record];
  ScanScales& scales = scan_scales_of(work.plan, record);
  const TokenWindow raw_gates(problem.g, place.chunk, head, 1);
  const TokenWindow raw_betas(problem.beta, place.chunk, head, 1);
  const int first = 2 * lane_index();
  const RawScalar raw_gate[2] = {raw_gates.fetch(first), raw_gates.fetch(first + 1)};
  const RawScalar raw_beta[2] = {raw_betas.fetch(first), raw_betas.fetch(first + 1)};
  const DecayGate gate(problem, head, 0);

  float step[2];
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const bool exists = raw_gates.holds(first + index, 0);
    const float g = exists ? gate.log_decay(problem, raw_gate[index].value()) : 0.0F;
    const auto slopes =
        exists ? gate.slopes(problem, raw_gate[index].value(), g) : DecayGate::Slopes{};
    gates.gate_slope[first + index] = slopes.by_gate;
    gates.rate_slope[first + index] = slopes.by_a_log;
    // The floor keeps the running sum finite, and small enough to register later steps.
    step[index] = kLog2E * (g < kNegligibleLogDecay ? kNegligibleLogDecay : g);
  }
  const float running = prefix_sum(step[0] + step[1]);
  const float total = __shfl_sync(kFullWarp, running, 31);

#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const int token = first + index;
    const float log2_decay = index == 0 ? running - step[1] : running;
    const float decay = ptx::exp2(log2_decay);
    const float beta =
        problem.beta.present() ? nonzero(erase_gate(problem, raw_beta[index].value())) : 1.0F;
    const float query_norm = gates.query_norm[token] = memory.query_norm[token];
    const float key_norm = gates.key_norm[token] = memory.key_norm[token];
    memory.log2_decay[entry][token] = gates.log2_decay[token] = log2_decay;
    memory.beta[entry][token] = gates.beta[token] = scales.write[token] = beta;
    scales.erase[token] = -beta * key_norm * decay;
    scales.key[token] = key_norm * ptx::exp2(total - log2_decay);
    scales.query[token] = query_norm * decay;
  }
  for (int key = lane_index(); key < work.plan.key_blocks * kBlock; key += 32) {
    decays_of(scales)[key] = ptx::exp2(total);
  }
}

template <int kPlanes>
__device__ __forceinline__ void decay_row(const GramRow& gram, int row, int entry,
                                          const Memory<kPlanes>& memory, InverseMemory& inverse,
                                          const Packed<kPlanes>& attention) {
  const float* log2_decay = memory.log2_decay[entry];
#pragma unroll
  for (int column = 0; column < kChunkBlocks; ++column) {
    if (column > row) {
      continue;
    }
    Block lower, causal;
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      const int late = row * kBlock + own_row(element);
      const int early = column * kBlock + own_column(element);
      const float weight = ptx::exp2(log2_decay[late] - log2_decay[early]) * memory.key_norm[early];
      const float erase = memory.beta[entry][late] * memory.key_norm[late];
      lower[element] = gram.key_key[column][element] * weight * erase;
      causal[element] =
          early <= late ? gram.query_key[column][element] * weight * memory.query_norm[late] : 0.0F;
    }
    attention.store(row, column, narrow<kPlanes>(causal));
    if (column < row) {
      Packed<2>{inverse.blocks}.store(row, column, narrow<2>(lower));
    } else {
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        inverse.diagonal[row][own_row(element)][own_column(element)] = lower[element];
      }
    }
  }
}

template <int kPlanes>
__global__ void __launch_bounds__(kThreads, 4) prepare_scalar(const __grid_constant__ Work work) {
  auto& memory = *reinterpret_cast<Memory<kPlanes>*>(ptx::dynamic_shared());
  const Problem& problem = work.problem;
  // Last to first, so that what the scans start with is still in L2.
  const ChunkHead place(work, problem.qk_heads, gridDim.x - 1 - blockIdx.x);
  const int siblings = problem.value_heads / problem.qk_heads;
  if (place.chunk.rows == 0) {
    // A stretch reads both of its chunks' gates.
    for (int sibling = 0; sibling < siblings && thread_index() < sizeof(TokenGates) / 16;
         ++sibling) {
      const int64_t record =
          record_of(work, place.slot, sibling_head(problem.q, place.head, sibling));
      reinterpret_cast<uint4*>(work.plan.gates + record)[thread_index()] = {};
    }
    outlast_prior_grid();
    return;
  }
  const int row = uniform(warp_index());
  // The gates are read by a few warps while the others wait, so they should be near by then.
  TokenWindow(thread_index() < kChunk ? problem.g : problem.beta, place.chunk,
              sibling_head(problem.q, place.head, 0), 1)
      .prefetch(thread_index() % kChunk);
  const GramRow gram = gram_row(work, place, row, memory);
  for (int sibling = 0; sibling < siblings; ++sibling) {
    const int entry = sibling % kChunkBlocks;
    if (entry == 0) {
      __syncthreads();  // the norms are stored, and the last siblings' gates are read
      if (sibling + row < siblings) {
        activate_gates(work, place, sibling_head(problem.q, place.head, sibling + row), row,
                       memory);
      }
      __syncthreads();  // these siblings' gates are stored
    }
    const int64_t record =
        record_of(work, place.slot, sibling_head(problem.q, place.head, sibling));
    InverseMemory& inverse = memory.inverse[sibling % 2];
    decay_row(gram, row, entry, memory, inverse, attention_of<kPlanes>(work.plan, record));
    invert(inverse, row, inverse_of(work.plan, record));
  }
  outlast_prior_grid();
}

template <int kPlanes>
Status launch(const Work& work, const Queue& queue) {
  Grid grid = chunk_grid(work, work.problem.qk_heads, kThreads, sizeof(Memory<kPlanes>));
  grid.overlaps_prior = work.prepares_early;
  return gpu::launch(prepare_scalar<kPlanes>, grid, queue, work);
}

}  // namespace

Status launch_prepare_scalar(const Work& work, const Queue& queue) {
  return with_planes(work.plan, [&]<int kPlanes>() { return launch<kPlanes>(work, queue); });
}

}  // namespace deltarule::detail::gpu::backward
