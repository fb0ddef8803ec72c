// Carries the state in registers through a run of chunks.
#pragma once

#include "cuda/sm80/chunk_steps.cuh"
#include "cuda/sm80/tile_copy.cuh"

namespace deltarule::detail::sm80 {

// Tokens [begin, end) of a block's sequence, and the record of the first chunk among them.
struct ChunkRun {
  int begin;
  int end;
  const std::byte* records;
};

// Copies a run's chunks into stages of shared memory.
template <typename Element>
class ChunkSource {
 public:
  __device__ __forceinline__ ChunkSource(const Problem& problem, const Workspace& workspace,
                                         const Slice& slice, const ChunkRun& run, int keys)
      : erasing_keys(slice.key_rows(workspace.erasing_keys, run.begin, problem.key_dim)),
        queries(slice.key_rows(workspace.queries, run.begin, problem.key_dim)),
        writing_keys(slice.key_rows(workspace.writing_keys, run.begin, problem.key_dim)),
        problem_(problem),
        shape_(workspace.scan),
        values_(slice.value_rows(problem.v, run.begin)),
        write_gates_(slice.value_rows(problem.w, run.begin)),
        records_(run.records),
        tokens_(run.end - run.begin),
        key_bytes_(keys * static_cast<int>(sizeof(Element))) {
    const int skipped = shape_.loader_warps > 0 ? 32 * shape_.state_warps() : 0;
    copiers_ = {thread_index() - skipped, thread_count() - skipped};
  }

  [[nodiscard]] __device__ __forceinline__ bool copies() const { return copiers_.index >= 0; }
  [[nodiscard]] __device__ __forceinline__ int key_pitch() const {
    return key_bytes_ + kRowPadding;
  }

  __device__ __forceinline__ void copy_keys(const Rows& rows, int chunk, std::byte* tile) const {
    copy_rows({tile, key_pitch(), kChunk, key_bytes_}, rows, chunk);
  }

  __device__ __forceinline__ void copy_record_and_values(int chunk, std::byte* stage) const {
    const StageLayout& layout = shape_.stage;
    const int record_bytes = shape_.record_bytes();
    const std::byte* record = records_ + int64_t{chunk} * problem_.value_heads * record_bytes;
#pragma unroll 1
    for (int byte = copiers_.index * kCopyBytes; byte < record_bytes;
         byte += copiers_.count * kCopyBytes) {
      ptx::copy_async_16(ptx::shared_address(stage) + byte, record + byte);
    }
    copy_rows({stage + layout.values, layout.value_pitch, kChunk, layout.value_pitch - kRowPadding},
              values_, chunk);
    if (problem_.w.present()) {
      copy_rows({stage + layout.write_gates, layout.write_gate_pitch, kChunk,
                 layout.write_gate_pitch - kRowPadding},
                write_gates_, chunk);
    }
  }

  Rows erasing_keys;
  Rows queries;
  Rows writing_keys;

 private:
  __device__ __forceinline__ void copy_rows(const SharedTile& tile, const Rows& rows,
                                            int chunk) const {
    copy_tile(tile, {rows.row(chunk * kChunk), rows.stride, rows.width}, tokens_ - chunk * kChunk,
              copiers_);
  }

  const Problem& problem_;
  const ScanShape& shape_;
  Rows values_;
  Rows write_gates_;
  const std::byte* records_;
  int tokens_;
  int key_bytes_;
  Copiers copiers_ = {};
};

// Waits until at most `pending` groups of this thread's copies are in flight, and for the block.
__device__ __forceinline__ void await_copies(int pending) {
  static_assert(kMaxStages <= 4);
  if (pending >= 2) {
    ptx::wait_copies<2>();
  } else if (pending == 1) {
    ptx::wait_copies<1>();
  } else {
    ptx::wait_copies<0>();
  }
  __syncthreads();
}

// Each warp holds all the keys of its strip, so warps meet only to share the copies. Returns the
// number of chunks done: it stops before one that needs the token loop.
template <typename Element, int kKeys>
__device__ __forceinline__ int run_whole_strips(const Problem& problem, const Workspace& workspace,
                                                const Slice& slice, const ChunkRun& run,
                                                Strip<Element, kKeys>& strip) {
  const ScanShape& shape = workspace.scan;
  const StageLayout& layout = shape.stage;
  const ChunkSource<Element> source(problem, workspace, slice, run, kKeys);
  const Rows out = slice.value_rows(problem.out, run.begin);
  const bool holds_state = warp_index() < shape.strips;
  const int first_column = warp_index() * kStripColumns;
  const int chunks = ceil_div(run.end - run.begin, kChunk);
  const int ahead = shape.stages - 1;

  int filling = 0;
#pragma unroll 1
  for (int chunk = -ahead; chunk < chunks; ++chunk) {
    await_copies(ahead - 1);
    if (source.copies() && chunk + ahead < chunks) {
      std::byte* stage = ptx::dynamic_shared() + filling * layout.bytes;
      source.copy_keys(source.erasing_keys, chunk + ahead, stage + layout.erasing_keys);
      source.copy_keys(source.queries, chunk + ahead, stage + layout.queries);
      if (workspace.writing_keys.present()) {
        source.copy_keys(source.writing_keys, chunk + ahead, stage + layout.writing_keys);
      }
      source.copy_record_and_values(chunk + ahead, stage);
    }
    ptx::commit_copies();
    filling = filling == ahead ? 0 : filling + 1;
    if (ahead == 0) {
      await_copies(0);
    }
    if (chunk < 0) {
      continue;
    }

    const std::byte* stage = ptx::dynamic_shared() + filling * layout.bytes;
    const auto& record = *reinterpret_cast<const ChunkRecord*>(stage);
    if (record.grows != 0) {
      return chunk;
    }
    if (!holds_state) {
      if (problem.state_limit > 0 && __syncthreads_and(1) == 0) {
        return chunk;
      }
      continue;
    }
    TokenTiles values;
    TokenTiles products[2];
    TokenTiles updates;
    load_written_values<Element>(problem, layout, stage, first_column, values);
    strip.project({{stage + layout.erasing_keys, source.key_pitch()},
                   {stage + layout.queries, source.key_pitch()}},
                  products);
    solve_updates<Element>(record, values, products[0], updates);
    if (problem.state_limit > 0 &&
        __syncthreads_and(stays_within(problem.state_limit, strip, record, updates)) == 0) {
      return chunk;
    }
    TokenTiles& outputs = products[1];
    scale_tokens(outputs, record.read);
    multiply_triangle<kIsFloat<Element>>(record.attention, updates, outputs);
    scale_tokens(updates, record.carry);
    strip.update(reinterpret_cast<const float*>(&record + 1),
                 {stage + layout.writing_keys, source.key_pitch()}, updates);
    store_outputs<Element>(outputs, {out.row(chunk * kChunk), out.stride, out.width},
                           run.end - run.begin - chunk * kChunk, first_column);
  }
  return chunks;
}

// Sums a product over the warps that share a strip; each of them gets the same bits.
__device__ __forceinline__ void sum_key_groups(const ScanShape& shape, TokenTiles& product) {
  auto* partial = reinterpret_cast<float4*>(ptx::dynamic_shared() + shape.stage.partial_sums);
  const auto place = [partial](int warp, int tile) -> float4& {
    return partial[(warp * kTokenTiles + tile) * 32 + lane_index()];
  };
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    float(&own)[4] = product[tile];
    place(warp_index(), tile) = {own[0], own[1], own[2], own[3]};
    own[0] = own[1] = own[2] = own[3] = 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int warp = warp_index() % shape.strips; warp < shape.state_warps(); warp += shape.strips) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const float4 term = place(warp, tile);
      product[tile][0] += term.x;
      product[tile][1] += term.y;
      product[tile][2] += term.z;
      product[tile][3] += term.w;
    }
  }
}

// The same for keys that outgrow one warp's registers: several warps share each strip, and the
// operands take turns in one tile.
template <typename Element>
__device__ __forceinline__ int run_shared_strips(const Problem& problem, const Workspace& workspace,
                                                 const Slice& slice, const ChunkRun& run,
                                                 Strip<Element, kGroupKeys>& strip) {
  const ScanShape& shape = workspace.scan;
  const ChunkSource<Element> source(problem, workspace, slice, run, shape.keys());
  const Rows out = slice.value_rows(problem.out, run.begin);
  const int first_key = warp_index() / shape.strips * kGroupKeys;
  const int first_column = warp_index() % shape.strips * kStripColumns;
  const int chunks = ceil_div(run.end - run.begin, kChunk);
  std::byte* stage = ptx::dynamic_shared();
  std::byte* tile = stage + shape.stage.erasing_keys;
  const KeyTile own_keys = {tile + first_key * sizeof(Element), source.key_pitch()};
  const auto& record = *reinterpret_cast<const ChunkRecord*>(stage);
  const auto fill_tile = [&](const Rows& rows, int chunk) {
    source.copy_keys(rows, chunk, tile);
    ptx::commit_copies();
    await_copies(0);
  };

#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    __syncthreads();
    source.copy_record_and_values(chunk, stage);
    TokenTiles outputs;
    TokenTiles product[1] = {};
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      memcpy(outputs, product[0], sizeof(outputs));
      fill_tile(turn == 0 ? source.queries : source.erasing_keys, chunk);
      strip.project({own_keys}, product);
      sum_key_groups(shape, product[0]);
    }
    TokenTiles values;
    TokenTiles updates;
    load_written_values<Element>(problem, shape.stage, stage, first_column, values);
    solve_updates<Element>(record, values, product[0], updates);
    if (record.grows != 0 ||
        (problem.state_limit > 0 &&
         __syncthreads_and(stays_within(problem.state_limit, strip, record, updates)) == 0)) {
      return chunk;
    }
    if (first_key == 0) {
      scale_tokens(outputs, record.read);
      multiply_triangle<kIsFloat<Element>>(record.attention, updates, outputs);
      store_outputs<Element>(outputs, {out.row(chunk * kChunk), out.stride, out.width},
                             run.end - run.begin - chunk * kChunk, first_column);
    }
    if (workspace.writing_keys.present()) {
      fill_tile(source.writing_keys, chunk);
    }
    scale_tokens(updates, record.carry);
    strip.update(reinterpret_cast<const float*>(&record + 1) + first_key, own_keys, updates);
  }
  return chunks;
}

// Takes the state from its resting place and puts it back. Returns the number of chunks done.
template <typename Element, int kKeys, bool kSharedStrips>
__device__ __forceinline__ int run_chunks(const Problem& problem, const Workspace& workspace,
                                          const Slice& slice, const ChunkRun& run) {
  const ScanShape& shape = workspace.scan;
  const RestingState state(problem, shape);
  const bool holds_state = warp_index() < shape.state_warps();
  const int first_key = kSharedStrips ? warp_index() / shape.strips * kKeys : 0;
  const int first_column = warp_index() % shape.strips * kStripColumns;
  Strip<Element, kKeys> strip = {};
  if (holds_state) {
    strip.pair_with(state, first_key, first_column, [](float& held, float& rest) { held = rest; });
  }
  int done = 0;
  if constexpr (kSharedStrips) {
    done = run_shared_strips(problem, workspace, slice, run, strip);
  } else {
    done = run_whole_strips(problem, workspace, slice, run, strip);
  }
  await_copies(0);
  if (holds_state) {
    strip.pair_with(state, first_key, first_column, [](float& held, float& rest) { rest = held; });
  }
  __syncthreads();
  return done;
}

}  // namespace deltarule::detail::sm80
