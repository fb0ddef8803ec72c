// The warps of a slab scan that work on tokens. For each strip, one solves for the updates and
// another forms the outputs. Their inputs come by asynchronous copies, a chunk ahead.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/slabs/exchange.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// A lane's part of a Triangle.
template <bool kSplit>
struct HeldTriangle {
  RightOperand<kSplit> blocks[kTriangleBlocks];

  __device__ __forceinline__ explicit HeldTriangle(const Triangle& matrix) {
#pragma unroll
    for (int block = 0; block < kTriangleBlocks; ++block) {
      blocks[block] = operand_of<kSplit>(matrix, block);
    }
  }
};

template <bool kSplit>
__device__ __forceinline__ RightOperand<kSplit> operand_of(const HeldTriangle<kSplit>& matrix,
                                                           int block) {
  return matrix.blocks[block];
}

// A lane's part of a record's scales.
struct HeldScales {
  float2 pairs[kTokenTiles];

  __device__ __forceinline__ explicit HeldScales(const float (&scales)[kChunk]) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      pairs[tile] = *reinterpret_cast<const float2*>(&scales[own_token(2 * tile)]);
    }
  }

  // Of an entry of TokenSums.
  __device__ __forceinline__ float operator[](int entry) const {
    return entry % 2 == 0 ? pairs[entry / 4].x : pairs[entry / 4].y;
  }
};

// A lane's two columns of a strip. Past the last column it repeats the slice's first two.
__device__ __forceinline__ RunRows strip_rows(const Rows& rows, const TokenView& view,
                                              const Slice& slice, const ChunkRun& run, int strip) {
  const int column = strip * kStripColumns + 2 * quad_index();
  return {rows, run, column < slice.columns ? column * element_bytes(view.dtype) : 0};
}

// Starts a warp's copy of some bytes of a record.
template <int kOffset, int kBytes>
__device__ __forceinline__ void fetch_part(ChunkRecord& to, const ChunkRecord& from) {
  const int own_byte = kOffset + lane_index() * kCopyBytes;
#pragma unroll
  for (int byte = 0; byte < kBytes; byte += 32 * kCopyBytes) {
    if (byte + 32 * kCopyBytes <= kBytes || byte + own_byte < kOffset + kBytes) {
      ptx::copy_async_16(ptx::shared_address(&to) + own_byte + byte,
                         reinterpret_cast<const std::byte*>(&from) + own_byte + byte);
    }
  }
}

inline constexpr int kScaleBytes = kChunk * sizeof(float);

__device__ __forceinline__ void await_copies() {
  ptx::wait_copies<0>();
  __syncwarp();
}

// What a solving warp copies of each chunk. It is a stage to load_written_values.
template <typename Element>
class SolverInputs {
 public:
  __device__ __forceinline__ SolverInputs(const Problem& problem, const Workspace& workspace,
                                          const Slice& slice, const ChunkRun& run, int strip)
      : problem_(problem),
        exchange_(Exchange::of(workspace.scan, strip)),
        records_(records_of(problem, workspace.scan, run)),
        tokens_(run.end - run.begin),
        values_(columns_of(slice.value_rows(problem.v, run.begin), problem.v, strip)),
        write_gates_(
            columns_of(slice.write_gate_rows(problem, workspace, run.begin), problem.w, strip)),
        streams_(values_.is_made_of(kCopyBytes) && !problem.w.present()) {}

  [[nodiscard]] __device__ __forceinline__ Tile values() const {
    return {exchange_.values.bytes, kStripColumns * sizeof(Element)};
  }
  [[nodiscard]] __device__ __forceinline__ Tile write_gates() const {
    return {exchange_.write_gates.bytes, kStripColumns * element_bytes(problem_.w.dtype)};
  }

  // A chunk past the last is the last record again, with zeros for its values.
  __device__ __forceinline__ void fetch(int chunk) const {
    const ChunkRecord& record = records_[chunk];
    fetch_part<offsetof(ChunkRecord, solve), sizeof(Triangle)>(exchange_.record, record);
    fetch_part<offsetof(ChunkRecord, erase), kScaleBytes>(exchange_.record, record);
    fetch_part<offsetof(ChunkRecord, carry), sizeof(ChunkRecord) - offsetof(ChunkRecord, carry)>(
        exchange_.record, record);
    const int first = chunk * kChunk;
    if (streams_) [[likely]] {
      load_rows<kChunk, sizeof(Element), 1, true>(values(), values_.from_row(first),
                                                  tokens_ - first);
    } else {
      load_rows<kChunk, sizeof(Element)>(values(), values_.from_row(first), tokens_ - first);
      if (problem_.w.present()) {
        load_rows<kChunk, sizeof(float)>(write_gates(), write_gates_.from_row(first),
                                         tokens_ - first);
      }
    }
    ptx::commit_copies();
  }

 private:
  static __device__ __forceinline__ Rows columns_of(const Rows& rows, const TokenView& view,
                                                    int strip) {
    const int skipped = strip * kStripColumns * element_bytes(view.dtype);
    return {rows.data + skipped, rows.stride, rows.width - skipped};
  }

  const Problem& problem_;
  Exchange& exchange_;
  RunChunks<ChunkRecord> records_;
  int tokens_;
  Rows values_;
  Rows write_gates_;
  bool streams_;
};

// A chunk's solve, with all the work done that does not wait for K S.
template <typename Element>
struct Solver {
  HeldTriangle<kIsFloat<Element>> solve;
  HeldScales erase;
  HeldScales carry;
  TokenSums written;
  int32_t grows;

  __device__ __forceinline__ Solver(const ChunkRecord& record, const TokenSums& values)
      : solve(record.solve),
        erase(record.erase),
        carry(record.carry),
        written(values),
        grows(record.grows) {}

  __device__ __forceinline__ void run(Exchange& exchange) const {
    TokenSums residuals = sum_slabs<Element>(exchange.stored);
#pragma unroll
    for (int entry = 0; entry < TokenSums::kEntries; ++entry) {
      residuals[entry] = written[entry] - erase[entry] * residuals[entry];  // R = w V - erase K S
    }
    TokenSums updates = {};
    multiply_triangle<kIsFloat<Element>>(solve, residuals, updates);  // U = T R
    exchange.updates.store(updates);
#pragma unroll
    for (int entry = 0; entry < TokenSums::kEntries; ++entry) {
      updates[entry] *= carry[entry];
    }
    Packed<Element>(updates).store(exchange.carried);
  }
};

template <typename Element>
__device__ __forceinline__ int solve_strip(const Problem& problem, const Workspace& workspace,
                                           const Slice& slice, const ChunkRun& run, int strip) {
  const ScanShape& shape = workspace.scan;
  Exchange& exchange = Exchange::of(shape, strip);
  const SolverInputs<Element> inputs(problem, workspace, slice, run, strip);
  inputs.fetch(0);
  zero_missing_slabs(shape, exchange.stored);
  const auto take_and_load = [&](int next_chunk) {
    await_copies();
    TokenSums written;
    load_written_values<Element>(problem, inputs, 0, written);
    const Solver<Element> taken(exchange.record, written);
    __syncwarp();  // every lane has read
    inputs.fetch(next_chunk);
    return taken;
  };

  // Made at the top of the loop, a solver's work would sink between the barriers, where all wait.
  auto solver = take_and_load(1);
  int chunk = 0;
#pragma unroll 1
  while (!sync_stored(solver.grows != 0)) {
    solver.run(exchange);
    sync_solved();
    if (++chunk == run.chunks()) {
      break;
    }
    solver = take_and_load(chunk + 1);
  }
  ptx::wait_copies<0>();
  return chunk;
}

// Starts later chunks on their way from DRAM, since a 16-bit chunk is done before a load from there
// would be. The strips of a head take turns at its rows of keys.
class Lookahead {
 public:
  static constexpr int kChunks = 4;

  __device__ __forceinline__ Lookahead(const Problem& problem, const Workspace& workspace,
                                       const Slice& slice, const ChunkRun& run, int strip)
      : turns_(workspace.scan.slices * workspace.scan.strips),
        first_line_(slice.first_column / kStripColumns + strip + turns_ * lane_index()),
        key_bytes_(problem.key_dim * element_bytes(problem.q.dtype)),
        record_bytes_(workspace.scan.record_bytes()),
        has_writing_keys_(workspace.writing_keys.present()),
        has_write_gates_(problem.w.present()),
        erasing_keys_(slice.key_rows(workspace, kErasingKeys, run.begin, 0), run, 0),
        queries_(slice.key_rows(workspace, kQueries, run.begin, 0), run, 0),
        writing_keys_(slice.key_rows(workspace, kWritingKeys, run.begin, 0), run, 0),
        values_(strip_rows(slice.value_rows(problem.v, run.begin), problem.v, slice, run, strip)),
        write_gates_(strip_rows(slice.write_gate_rows(problem, workspace, run.begin), problem.w,
                                slice, run, strip)) {}

  __device__ __forceinline__ void fetch(const RunChunks<ChunkRecord>& records, int chunk) const {
    constexpr int kLineBytes = 128;
    ptx::prefetch_l2(&values_.at<std::byte>(chunk * kChunk + lane_index()));
    if (has_write_gates_) {
      ptx::prefetch_l2(&write_gates_.at<std::byte>(chunk * kChunk + lane_index()));
    }
    // A row of keys has at most two lines, and a record fewer than a chunk's rows have.
#pragma unroll 1
    for (int line = first_line_; line < 2 * kChunk; line += 32 * turns_) {
      const int row = chunk * kChunk + line % kChunk;
      if (const int byte = line / kChunk * kLineBytes; byte < key_bytes_) {
        ptx::prefetch_l2(&erasing_keys_.at<std::byte>(row, byte));
        ptx::prefetch_l2(&queries_.at<std::byte>(row, byte));
        if (has_writing_keys_) {
          ptx::prefetch_l2(&writing_keys_.at<std::byte>(row, byte));
        }
      }
      if (line * kLineBytes < record_bytes_) {
        ptx::prefetch_l2(reinterpret_cast<const std::byte*>(&records[chunk]) + line * kLineBytes);
      }
    }
  }

 private:
  int turns_;
  int first_line_;
  int key_bytes_;
  int record_bytes_;
  bool has_writing_keys_;
  bool has_write_gates_;
  RunRows erasing_keys_;
  RunRows queries_;
  RunRows writing_keys_;
  RunRows values_;
  RunRows write_gates_;
};

template <typename Element>
__device__ __forceinline__ int output_strip(const Problem& problem, const Workspace& workspace,
                                            const Slice& slice, const ChunkRun& run, int strip) {
  const ScanShape& shape = workspace.scan;
  Exchange& exchange = Exchange::of(shape, strip);
  const RunChunks<ChunkRecord> records = records_of(problem, shape, run);
  const RunRows rows =
      strip_rows(slice.value_rows(problem.out, run.begin), problem.out, slice, run, strip);
  const bool has_columns = strip * kStripColumns + 2 * quad_index() < slice.columns;
  const Lookahead lookahead(problem, workspace, slice, run, strip);
  const auto fetch = [&](int chunk) {
    fetch_part<offsetof(ChunkRecord, attention), sizeof(Triangle)>(exchange.record, records[chunk]);
    fetch_part<offsetof(ChunkRecord, read), kScaleBytes>(exchange.record, records[chunk]);
    ptx::commit_copies();
  };
  fetch(0);
  zero_missing_slabs(shape, exchange.read);

  // It takes a chunk's sums after sync_solved, and stores the outputs while the next is solved.
  int chunk = 0;
#pragma unroll 1
  for (bool goes_on = !sync_stored(); goes_on; ++chunk) {
    if constexpr (!kIsFloat<Element>) {
      lookahead.fetch(records, chunk + Lookahead::kChunks);
    }
    sync_solved();
    TokenSums outputs = sum_slabs<Element>(exchange.read);
    const TokenSums updates = exchange.updates.load();
    await_copies();
    const HeldTriangle<kIsFloat<Element>> attention(exchange.record.attention);
    const HeldScales read(exchange.record.read);
    __syncwarp();  // every lane has read
    fetch(chunk + 1);
    goes_on = chunk + 1 < run.chunks() && !sync_stored();
#pragma unroll
    for (int entry = 0; entry < TokenSums::kEntries; ++entry) {
      outputs[entry] *= read[entry];
    }
    // O = read Q S + P U
    multiply_triangle<kIsFloat<Element>>(attention, updates, outputs);
    with_stored_type<Element>(problem.out, [&]<typename Stored>(Stored) {
#pragma unroll
      for (int index = 0; index < kOwnTokens; ++index) {
        const auto& tile = outputs.half_block(index / 2);
        if (const int row = chunk * kChunk + own_token(index); has_columns && rows.has(row)) {
          rows.at<PairIn<Stored>>(row) = narrow_pair<Stored>(tile[index % 2], tile[2 + index % 2]);
        }
      }
    });
  }
  ptx::wait_copies<0>();
  return chunk;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
