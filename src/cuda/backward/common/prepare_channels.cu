// For per-channel gates: each chunk's decayed q, k and b k, its inverse T and its attention P. A
// block takes one value head, a warp 16 tokens, and a lane one channel after another.
//
// Two tokens meet when the runs of 1, 2, 4, 8 or 16 tokens that hold them are joined. The later one
// is then decayed from the joint and the earlier one up to it, so both factors are at most 1.
#include "cuda/backward/common/columns.cuh"
#include "cuda/backward/common/inverse.cuh"
#include "cuda/ops/l2_norm.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 32 * kChunkBlocks;
constexpr int kLevels = 4;  // of joins within a block
constexpr int kRoundChannels = 32;

template <int kPlanes>
struct Memory {
  // Tiles have a row for each channel of a round.
  static constexpr int kKeyBytes = kPlanes * kRoundChannels * row_pitch(kChunk);
  static constexpr int kOwnBytes = kPlanes * kRoundChannels * row_pitch(2 * kBlock);

  alignas(16) TokenGates gates;
  alignas(16) float attention[kChunkBlocks][kBlock][kBlock];  // the diagonal blocks
  float decays[2][kChunkBlocks][kRoundChannels];
  alignas(16) std::byte own[kChunkBlocks][kOwnBytes];
  union {
    alignas(16) std::byte keys[2][kKeyBytes];
    InverseMemory inverse;
  };
};

// This warp's row of the two Gram matrices, without the norms.
struct GramRow {
  Block query_key[kChunkBlocks - 1];  // nearest first
  Block erase_key[kChunkBlocks - 1];
  // Rows: the 8 later queries, then the 8 later erasing keys. Columns: the 8 earlier keys.
  Block joins[kLevels];
  Block own;  // column 0: each query with its own key
};

struct Columns {
  Column query, erase, key, decay;
};

// The token that is number `index` among the earlier halves of runs of 2 x `length`.
__device__ __forceinline__ constexpr int earlier_token(int index, int length) {
  return index / length * 2 * length + index % length;
}

// The norms, a scalar beta, and w v for the scan: two threads to a token.
template <int kPlanes>
__device__ __forceinline__ void prepare_rows(const Work& work, const ChunkHead& place,
                                             TokenGates& shared) {
  const Problem& problem = work.problem;
  const int token = thread_index() / 2;
  const int first = thread_index() % 2 * kPiece;
  const auto window = [&](const TokenView& view, int channels) {
    return TokenWindow(view, place.chunk, place.head, channels);
  };
  const bool has_beta = problem.beta.present() && !problem.beta.per_channel;
  const float raw_beta = has_beta ? window(problem.beta, 1).load(token, 0) : 0.0F;
  float query_squares = 0;
  float key_squares = 0;
  if (problem.l2_norm) {
    const TokenWindow queries = window(problem.q, problem.key_dim);
    const TokenWindow keys = window(problem.k, problem.key_dim);
    for (int channel = first; channel < problem.key_dim; channel += 2 * kPiece) {
      const Piece query = queries.load_piece(token, channel);
      const Piece key = keys.load_piece(token, channel);
#pragma unroll
      for (int index = 0; index < kPiece; ++index) {
        query_squares += query.at[index] * query.at[index];
        key_squares += key.at[index] * key.at[index];
      }
    }
  }
  const float query_norm =
      static_cast<float>(problem.scale) * l2_factor(problem, sum_lanes<1, 1>(query_squares));
  const float key_norm = l2_factor(problem, sum_lanes<1, 1>(key_squares));
  if (first == 0) {
    const int64_t record = record_of(work, place.slot, place.head);
    TokenGates& gates = work.plan.gates[record];
    ScanScales& scales = scan_scales_of(work.plan, record);
    shared.beta[token] = gates.beta[token] = scales.write[token] =
        has_beta ? nonzero(erase_gate(problem, raw_beta)) : 1.0F;
    shared.query_norm[token] = gates.query_norm[token] = scales.query[token] = query_norm;
    shared.key_norm[token] = gates.key_norm[token] = scales.key[token] = key_norm;
    scales.erase[token] = -key_norm;
  }
  if (problem.w.present() && work.plan.states != nullptr) {
    const TokenWindow values = window(problem.v, problem.value_dim);
    const TokenWindow writes = window(problem.w, problem.value_dim);
    const auto written = RowWindow<kPlanes>::of(work.plan.update, place.chunk, place.head);
    for (int channel = first; channel < problem.value_dim; channel += 2 * kPiece) {
      Piece value = values.load_piece(token, channel);
      const Piece write = writes.load_piece(token, channel);
#pragma unroll
      for (int index = 0; index < kPiece; ++index) {
        value.at[index] *= write.at[index];
      }
      written.store_piece(token, channel, value);
    }
  }
  __syncwarp();
}

// sum += first^T second, over the warp's channels.
template <int kPlanes>
__device__ __forceinline__ void add_outer_products(Block& sum, const Tile<kPlanes>& own,
                                                   const Column& first, const Column& second) {
  first.store(own, lane_index(), 0);
  second.store(own, lane_index(), 1);
  __syncwarp();
#pragma unroll
  for (int depth = 0; depth < kRoundChannels / kBlock; ++depth) {
    add_product(sum, left(own.block(depth, 0).transposed()), right(own.block(depth, 1)));
  }
  __syncwarp();
}

// Leaves q and b k decayed from the block's start, k up to its end, and the total in decay[0].
template <int kPlanes>
__device__ __forceinline__ void join_block(Columns& columns, const Tile<kPlanes>& own,
                                           GramRow& gram) {
  Column products, ones;
#pragma unroll
  for (int token = 0; token < kBlock; ++token) {
    products[token] = columns.query[token] * columns.key[token];
    columns.query[token] *= columns.decay[token];
    columns.erase[token] *= columns.decay[token];
  }
  ones[0] = 1;
  add_outer_products(gram.own, own, products, ones);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const int length = 1 << level;
    Column later, earlier;
#pragma unroll
    for (int index = 0; index < kBlock / 2; ++index) {
      const int early = earlier_token(index, length);
      const int start = early - index % length;
      earlier[index] = columns.key[early];
      later[index] = columns.query[early + length];
      later[kBlock / 2 + index] = columns.erase[early + length];
      columns.key[early] *= columns.decay[start + length];
      columns.query[early + length] *= columns.decay[start];
      columns.erase[early + length] *= columns.decay[start];
    }
#pragma unroll
    for (int start = 0; start < kBlock; start += 2 * length) {
      columns.decay[start] *= columns.decay[start + length];
    }
    add_outer_products(gram.joins[level], own, later, earlier);
  }
}

// Through shared memory, which turns columns into whole pieces of rows.
template <int kPlanes>
__device__ __forceinline__ void write_columns(const RowWindow<kPlanes>& rows, int row,
                                              const Tile<kPlanes>& own, const Column& column) {
  column.store(own, lane_index(), 0);
  __syncwarp();
  const Left<kPlanes> low = own.block(0, 0).transposed();
  const Left<kPlanes> high = own.block(1, 0).transposed();
  __syncwarp();
  own.block(0, 0).place.store(low);
  own.block(0, 1).place.store(high);
  __syncwarp();
  const int first = lane_index() % 4 * kPiece;
#pragma unroll
  for (int index = 0; index < 2 * kPlanes; ++index) {
    const int token = own_row(2 * (index % 2));
    if (rows.holds(row * kBlock + token, first)) {
      *reinterpret_cast<uint4*>(rows.at(row * kBlock + token, first, index / 2)) =
          *reinterpret_cast<const uint4*>(own.at(token, first, index / 2));
    }
  }
  __syncwarp();
}

template <int kPlanes>
__device__ __forceinline__ void take_round(const Work& work, const ChunkHead& place, int row,
                                           int round, Columns& columns, Memory<kPlanes>& memory,
                                           GramRow& gram) {
  const Plan& plan = work.plan;
  const Tile<kPlanes> own{memory.own[row], 2 * kBlock, kRoundChannels};
  const Tile<kPlanes> keys{memory.keys[round % 2], kChunk, kRoundChannels};
  auto& decays = memory.decays[round % 2];
  join_block(columns, own, gram);
  columns.key.store(keys, lane_index(), row);
  decays[row][lane_index()] = columns.decay[0];
  __syncthreads();  // every block's keys and decays are shared

  float before = 1;
#pragma unroll
  for (int distance = 1; distance < kChunkBlocks; ++distance) {
    if (distance <= row) {
      (columns.query * before).store(own, lane_index(), 0);
      (columns.erase * before).store(own, lane_index(), 1);
      __syncwarp();
#pragma unroll
      for (int depth = 0; depth < kRoundChannels / kBlock; ++depth) {
        const Right<kPlanes> earlier = keys.block(depth, row - distance);
        // Q K^T and (b K) K^T
        add_product(gram.query_key[distance - 1], left(own.block(depth, 0).transposed()), earlier);
        add_product(gram.erase_key[distance - 1], left(own.block(depth, 1).transposed()), earlier);
      }
      __syncwarp();
      before *= decays[row - distance][lane_index()];
    }
  }
  float after = 1;
  for (int later = row + 1; later < kChunkBlocks; ++later) {
    after *= decays[later][lane_index()];
  }

  const int first = round * kRoundChannels;
  const auto write = [&](const Rows& rows, const Column& column) {
    write_columns(RowWindow<kPlanes>::of(rows, place.chunk, place.head, first), row, own, column);
  };
  write(plan.query, columns.query * before);
  write(plan.erase, columns.erase * before);
  write(plan.key, columns.key * after);
  if (const int channel = first + lane_index(); row == 0 && channel < plan.key_blocks * kBlock) {
    decays_of(scan_scales_of(plan, record_of(work, place.slot, place.head)))[channel] =
        columns.decay[0] * after;
  }
}

// Applies the norms, and puts P in its record and A where the inverse wants it.
template <int kPlanes>
__device__ __forceinline__ void place_row(const GramRow& gram, int row, Memory<kPlanes>& memory,
                                          const Packed<kPlanes>& attention) {
  const float* query_norm = memory.gates.query_norm + row * kBlock;
  const float* key_norm = memory.gates.key_norm + row * kBlock;
#pragma unroll
  for (int distance = 1; distance < kChunkBlocks; ++distance) {
    if (distance <= row) {
      Block causal = scale_columns(gram.query_key[distance - 1], key_norm - distance * kBlock);
      Block lower = scale_columns(gram.erase_key[distance - 1], key_norm - distance * kBlock);
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        causal[element] *= query_norm[own_row(element)];
        lower[element] *= key_norm[own_row(element)];
      }
      attention.store(row, row - distance, narrow<kPlanes>(causal));
      Packed<2>{memory.inverse.blocks}.store(row, row - distance, narrow<2>(lower));
    }
  }

  auto& own_attention = memory.attention[row];
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const int length = 1 << level;
#pragma unroll
    for (int element = 0; element < 2; ++element) {
      if (own_row(0) / length == own_column(element) / length) {
        const int late = earlier_token(own_row(0), length) + length;
        const int early = earlier_token(own_column(element), length);
        own_attention[late][early] = gram.joins[level][element];
        memory.inverse.diagonal[row][late][early] =
            gram.joins[level][element + 2] * key_norm[late] * key_norm[early];
      }
    }
  }
  if (own_column(0) == 0) {
    own_attention[own_row(0)][own_row(0)] = gram.own[0];
    own_attention[own_row(2)][own_row(2)] = gram.own[2];
  }
  __syncwarp();
  Block causal;
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    const int late = own_row(element);
    const int early = own_column(element);
    causal[element] =
        early <= late ? own_attention[late][early] * query_norm[late] * key_norm[early] : 0.0F;
  }
  attention.store(row, row, narrow<kPlanes>(causal));
}

template <int kPlanes>
__global__ void __launch_bounds__(kThreads, 3) prepare_channels(const __grid_constant__ Work work) {
  auto& memory = *reinterpret_cast<Memory<kPlanes>*>(ptx::dynamic_shared());
  const Problem& problem = work.problem;
  const ChunkHead place(work, problem.value_heads);
  if (place.chunk.rows == 0) {
    outlast_prior_grid();
    return;
  }
  const int row = uniform(warp_index());
  prepare_rows<kPlanes>(work, place, memory.gates);

  GramRow gram;
#pragma unroll 1
  for (int round = 0; round * kRoundChannels < problem.key_dim; ++round) {
    const ColumnPlace column(place.chunk, row, place.head, round * kRoundChannels + lane_index(),
                             problem.key_dim);
    const RawColumns raw(problem, column);
    Columns columns{
        .query = raw.query.widen_keys<kPlanes>(problem.q.dtype),
        .erase = raw.betas<kPlanes>(problem, memory.gates.beta + row * kBlock),
        .key = raw.key.widen_keys<kPlanes>(problem.k.dtype),
        .decay = raw.log_decays<kPlanes>(problem, {problem, place.head, column.channel}, column)};
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      columns.erase[token] *= columns.key[token];
      columns.decay[token] = ptx::exp2(kLog2E * columns.decay[token]);
    }
    take_round(work, place, row, round, columns, memory, gram);
  }
  __syncthreads();  // no warp reads the rounds' tiles any more
  const int64_t record = record_of(work, place.slot, place.head);
  place_row(gram, row, memory, attention_of<kPlanes>(work.plan, record));
  invert(memory.inverse, row, inverse_of(work.plan, record));
  outlast_prior_grid();
}

template <int kPlanes>
Status launch(const Work& work, const Queue& queue) {
  Grid grid = chunk_grid(work, work.problem.value_heads, kThreads, sizeof(Memory<kPlanes>));
  grid.overlaps_prior = work.prepares_early;
  return gpu::launch(prepare_channels<kPlanes>, grid, queue, work);
}

}  // namespace

Status launch_prepare_channels(const Work& work, const Queue& queue) {
  return with_planes(work.plan, [&]<int kPlanes>() { return launch<kPlanes>(work, queue); });
}

}  // namespace deltarule::detail::gpu::backward
