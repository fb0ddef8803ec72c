// The part of the work that needs no state: a warp turns one chunk of one head into its record.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/channel_gram.cuh"
#include "cuda/sm80/gram.cuh"
#include "cuda/sm80/workspace.hpp"
#include "cuda/tile/gates.cuh"

namespace deltarule::detail::sm80 {

// The scalar gates of a lane's token. A token past the chunk's end neither decays nor writes.
struct TokenGates {
  float log2_decay = 0;
  float beta = 0;
};

template <Variant kVariant>
__device__ __forceinline__ TokenGates load_token_gates(const Problem& problem,
                                                       const ChunkHead& chunk) {
  TokenGates gates;
  if (lane_index() >= chunk.rows.length) {
    return gates;
  }
  const auto load = [&chunk](const TokenView& view) {
    return gpu::load_element(chunk.of(view, 1).row(lane_index()), view.dtype, 0);
  };
  const bool has_beta = kVariant != Variant::kChannelGates && problem.beta.present();
  gates.beta = has_beta ? gpu::erase_gate(problem, load(problem.beta)) : 1.0F;
  if (kVariant == Variant::kScalar && problem.g.present()) {
    const int gate_head = problem.g.head_of(chunk.head);
    gates.log2_decay =
        gpu::kLog2E * gpu::log_decay(problem, load(problem.g), gpu::gate_rate(problem, gate_head),
                                     gpu::load_parameter(problem.dt_bias, gate_head, 0));
  }
  return gates;
}

__device__ __forceinline__ float running_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullWarp, x, distance);
    x += lane_index() >= distance ? earlier : 0.0F;
  }
  return x;
}

// Stores the entry in this lane's column. For 16-bit inputs the scan multiplies it, in TF32, with
// an operand that it leaves to be truncated: the entry makes up for that.
template <typename Element>
__device__ __forceinline__ void store_entry(Triangle& matrix, int row, float entry) {
  const int block_row = row / 8;
  const int block_column = lane_index() / 8;
  if (block_column <= block_row) {
    matrix.blocks[block_row * (block_row + 1) / 2 + block_column][row % 8 * 8 + lane_index() % 8] =
        kIsFloat<Element> ? entry : gpu::rounding_to_tf32(gpu::kTf32Shrinkage * entry);
  }
}

// Applies norms and scalar gates to the products, a lane a column: in place for K K^T, and into the
// record for Q K^T. The decay is a running product, so no strong one can swallow a later weak one.
template <typename Element>
__device__ __forceinline__ void apply_scalars(const Problem& problem, const TokenGates& gates,
                                              float from_start, Gram& gram, ChunkRecord& record) {
  const int lane = lane_index();
  const auto norm_factor = [&problem](float square) {
    return problem.l2_norm ? ptx::rsqrt(square + static_cast<float>(kL2NormEpsilon)) : 1.0F;
  };
  const float key_scale = norm_factor(gram.key_squares[lane]);
  const float query_scale =
      static_cast<float>(problem.scale) * norm_factor(gram.query_squares[lane]);
  gram.row_scales[lane] = {ptx::exp2(gates.log2_decay), gates.beta * key_scale, query_scale, 0.0F};
  __syncwarp();

  float carried = key_scale;
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    const auto [decay, erase, read, unused] = gram.row_scales[row];
    carried = row > lane ? carried * decay : carried;
    gram.key_key[row][lane] *= erase * carried;
    store_entry<Element>(record.attention, row,
                         row >= lane ? gram.query_key[row][lane] * read * carried : 0.0F);
  }
  record.erase[lane] = key_scale * from_start;
  record.read[lane] = query_scale * from_start;
  record.carry[lane] = carried;
  record.reach[lane] = key_scale * sqrtf(gram.key_squares[lane]);
  __syncwarp();
}

// (I + the strictly lower part of K K^T)^-1 Diag(beta), by forward substitution in fp32, a lane a
// column.
template <typename Element>
__device__ __forceinline__ void invert(const Gram& gram, float beta, Triangle& inverse) {
  float column[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    float entry = row == lane_index() ? beta : 0.0F;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const float4 loaded = *reinterpret_cast<const float4*>(&gram.key_key[row][first]);
      const float factors[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int index = 0; index < 4 && first + index < row; ++index) {
        entry -= factors[index] * column[first + index];
      }
    }
    column[row] = entry;
    store_entry<Element>(inverse, row, entry);
  }
}

__device__ __forceinline__ ChunkRows find_chunk(const Problem& problem, const Workspace& workspace,
                                                int32_t chunk) {
  if (workspace.chunk_table != nullptr) {
    return workspace.chunk_table[chunk];
  }
  const auto tokens = static_cast<int32_t>(problem.tokens);
  const int32_t per_sequence = ceil_div(tokens, kChunk);
  const int32_t first_row = chunk % per_sequence * kChunk;
  return {chunk / per_sequence, first_row, min(kChunk, tokens - first_row)};
}

template <typename Element, Variant kVariant>
inline constexpr int kScratchBytes = std::max<int>(
    sizeof(Gram), kVariant == Variant::kScalar
                      ? kScalarSlabsBytes
                      : kChannelSlabsBytes<Element, kVariant == Variant::kChannelGates>);

template <typename Element, Variant kVariant>
__global__ __launch_bounds__(
    32 * kPrepareWarps, kVariant == Variant::kScalar
                            ? 4
                            : 2) void prepare_chunks(const __grid_constant__ Problem problem,
                                                     const __grid_constant__ Workspace workspace) {
  ptx::wait_for_prior_grid();
  const auto task = static_cast<int32_t>(blockIdx.x * kPrepareWarps + warp_index());
  if (task >= workspace.chunks * problem.value_heads) {
    return;
  }
  const ChunkHead chunk = {find_chunk(problem, workspace, task / problem.value_heads),
                           task % problem.value_heads};
  if (chunk.rows.length == 0) {
    return;
  }
  std::byte* scratch = ptx::dynamic_shared() + warp_index() * kScratchBytes<Element, kVariant>;
  Gram& gram = *reinterpret_cast<Gram*>(scratch);
  auto& record = *reinterpret_cast<ChunkRecord*>(workspace.records +
                                                 int64_t{task} * workspace.scan.record_bytes());
  auto* chunk_decays = reinterpret_cast<float*>(&record + 1);

  float largest_gate = 0;
  int written_decays = 0;
  if constexpr (kVariant == Variant::kScalar) {
    form_scalar_gram<Element>(problem, chunk, scratch);
  } else {
    largest_gate = form_channel_gram<Element, kVariant == Variant::kChannelGates>(
        problem, workspace, chunk, scratch, chunk_decays);
    written_decays = ceil_div(problem.key_dim, kSlabKeys) * kSlabKeys;
  }
  const TokenGates gates = load_token_gates<kVariant>(problem, chunk);
  const float from_start = ptx::exp2(running_sum(gates.log2_decay));
  const float chunk_decay = __shfl_sync(kFullWarp, from_start, kChunk - 1);
  for (int key = written_decays + lane_index(); key < workspace.scan.keys(); key += 32) {
    chunk_decays[key] = chunk_decay;
  }
  const int grows = __any_sync(kFullWarp, largest_gate > 0 || gates.log2_decay > 0);
  if (lane_index() == 0) {
    record.grows = grows;
  }
  __syncwarp();
  apply_scalars<Element>(problem, gates, from_start, gram, record);
  invert<Element>(gram, gates.beta, record.solve);
}

template <typename Element, Variant kVariant>
Status launch_variant(const Problem& problem, const Workspace& workspace, const gpu::Queue& queue) {
  const auto tasks = static_cast<unsigned>(workspace.chunks * problem.value_heads);
  const gpu::Grid grid = {.blocks = ceil_div<unsigned>(tasks, kPrepareWarps),
                          .threads = 32 * kPrepareWarps,
                          .shared_bytes = kPrepareWarps * kScratchBytes<Element, kVariant>,
                          .overlaps_prior = true};
  return gpu::launch(prepare_chunks<Element, kVariant>, grid, queue, problem, workspace);
}

template <typename Element>
Status launch_prepare(const Problem& problem, const Workspace& workspace, const gpu::Queue& queue) {
  if (problem.variant == Variant::kScalar) {
    return launch_variant<Element, Variant::kScalar>(problem, workspace, queue);
  }
  return problem.variant == Variant::kChannelDecay
             ? launch_variant<Element, Variant::kChannelDecay>(problem, workspace, queue)
             : launch_variant<Element, Variant::kChannelGates>(problem, workspace, queue);
}

}  // namespace deltarule::detail::sm80
