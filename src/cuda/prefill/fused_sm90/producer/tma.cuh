// A producer warp's traffic for a stage: the last chunk's output out, the next chunk's tiles in.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The rows after a short chunk belong to another sequence, so TMA cannot store it.
template <typename Shape>
__device__ __forceinline__ void store_values(const Arguments& arguments, const TokenView& out,
                                             const Stage<Shape>& stage, const Lane& lane) {
  const Chunk& chunk = stage.notes.chunk;
  if (__builtin_expect(chunk.count < kChunk, 0)) {
    const Lane own = lane.afresh();
    constexpr int kRowLanes = 8 * Shape::kValueGroups;
    const int column = own.index % kRowLanes * 8;
    ChunkPanel& panel = stage.tiles.values[column / kGroupColumns];
    const int count = chunk.column + column < arguments.problem.value_dim ? chunk.count : 0;
    auto* rows =
        static_cast<uint16_t*>(out.data) + chunk.offset(out, chunk.head) + chunk.column + column;
#pragma unroll 1
    for (int row = own.index / kRowLanes; row < count; row += 32 / kRowLanes) {
      *reinterpret_cast<uint4*>(rows + row * out.token_stride) =
          panel.at<uint4>(row, column % kGroupColumns);
    }
    ptx::fence_async_proxy();
  } else if (ptx::elect_one()) {
    int4 at = chunk.box(chunk.head, chunk.column);
#pragma unroll
    for (int group = 0; group < Shape::kValueGroups; ++group, at.x += kGroupColumns) {
      const uint32_t source = stage.tiles.values[group].address();
      Shape::kChannelDecay ? ptx::stream_box_out(arguments.maps.out, at, source)
                           : ptx::store_box(arguments.maps.out, at, source);
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void store_output(const Arguments& arguments, const Stage<Shape>& stage,
                                             const Lane& lane) {
  if (stage.phase != 0 && !is_silent<Shape>(stage.notes.chunk)) {
    store_values(arguments, arguments.problem.out, stage, lane);
  }
}

// Returns once the convolved values have been read, since the output takes their place.
template <typename Shape>
__device__ __forceinline__ void save_values(const Arguments& arguments, const Stage<Shape>& stage,
                                            const Lane& lane) {
  ptx::fence_async_proxy();
  __syncwarp();
  store_values(arguments, arguments.saved_values, stage, lane);
  if (ptx::elect_one()) {
    ptx::wait_box_stores();
  }
}

template <typename Shape>
__device__ __forceinline__ void load_keys(const Arguments& arguments, const Stage<Shape>& stage,
                                          const Chunk& chunk) {
  ptx::Mbarrier& loaded = stage.notes.loaded;
  const bool has_queries = !is_silent<Shape>(chunk);
  loaded.expect_bytes((has_queries ? 2 : 1) * Shape::kKeyPanels * kPanelBytes);
  const auto load = [&](int part, const CUtensorMap& map) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnPanels; ++own) {
      const int panel = Shape::own_panel() + own;
      const int4 at = chunk.box(chunk.key_head, panel * kGroupColumns);
      const uint32_t place = stage.tiles.inputs[panel][part].address();
      if constexpr (!Shape::kTakesTurns) {
        ptx::load_box(place, map, at, loaded);
      } else if (panel < Shape::kKeyPanels || Shape::kKeyPanels > 1) {
        ptx::load_box_for_pair(place, map, at, loaded);
      }
    }
  };
  load(Tiles<Shape>::kKeys, arguments.maps.k);
  if (has_queries) {
    load(Tiles<Shape>::kQueries, arguments.maps.q);
  }
}

// The stage is busy until its chunk is consumed, so the next one can only come as far as L2.
template <typename Shape>
__device__ __forceinline__ void prefetch_tiles(const TensorMaps& maps, const Chunk& chunk) {
  if (chunk.count == 0) {
    return;
  }
#pragma unroll
  for (int panel = 0; panel < Shape::kOwnPanels; ++panel) {
    const int4 at = chunk.box(chunk.key_head, (Shape::own_panel() + panel) * kGroupColumns);
    ptx::prefetch_box(maps.k, at);
    if (!is_silent<Shape>(chunk)) {
      ptx::prefetch_box(maps.q, at);
    }
  }
#pragma unroll
  for (int group = 0; group < Shape::kValueGroups; ++group) {
    ptx::prefetch_box(maps.v, chunk.box(chunk.head, chunk.column + group * kGroupColumns));
  }
}

// Starts the state on its way while the chunks before it still run. Each of a head's blocks takes
// an equal run of its bytes, whichever columns those hold.
template <typename Shape>
__device__ __forceinline__ void prefetch_state(const Arguments& arguments, const Chunk& chunk) {
  const uint32_t bytes = arguments.state_run_bytes;
  if (__builtin_expect(!chunk.has(Chunk::kFirst), 1) || chunk.has(Chunk::kFromBoundary) ||
      chunk.start_slot < 0 || bytes == 0 || !ptx::elect_one()) {
    return;
  }
  const StateView& view = arguments.problem.initial_state;
  const Row state = row_at(view.data, view.dtype, view.offset(chunk.start_slot, chunk.head));
  ptx::prefetch_range(state.data + chunk.column / (Shape::kHalves * kGroupColumns) * bytes, bytes);
}

__device__ __forceinline__ void copy_chunk(Chunk& copy, const Chunk& chunk, const Lane& lane) {
  if (lane.index < static_cast<int>(sizeof(Chunk) / sizeof(int32_t))) {
    reinterpret_cast<int32_t*>(&copy)[lane.index] =
        reinterpret_cast<const int32_t*>(&chunk)[lane.index];
  }
  __syncwarp();
}

// Into the place of the last output, once that has left.
template <typename Shape>
__device__ __forceinline__ void load_values(const Arguments& arguments, const Stage<Shape>& stage,
                                            const Chunk& next) {
  if (ptx::elect_one()) {
    if constexpr (!Shape::kLayer) {
      ptx::wait_box_stores();
    }
    if (next.count > 0) {
      ptx::Mbarrier& loaded = stage.notes.values_loaded;
      loaded.expect_bytes(Shape::kValueGroups * kPanelBytes);
      int4 at = next.box(next.head, next.column);
#pragma unroll
      for (int group = 0; group < Shape::kValueGroups; ++group, at.x += kGroupColumns) {
        ptx::load_box(stage.tiles.values[group].address(), arguments.maps.v, at, loaded);
      }
    }
    stage.notes.values_loaded.arrive();
    if (Shape::kLayer && next.count > 0 && !is_silent<Shape>(next)) {
      ptx::prefetch_box(arguments.maps.norm_gate, next.box(next.head, next.column));
    }
  }
}

// 0 * NaN is NaN, so rows past the chunk's end must hold zeros, not merely get no weight.
__device__ __forceinline__ void zero_rows(ChunkPanel* panels, int panel_count, int first_row,
                                          int thread, int threads) {
#pragma unroll 1
  for (int row = first_row + thread / 8; row < kChunk; row += threads / 8) {
    for (int panel = 0; panel < panel_count; ++panel) {
      panels[panel].at<uint4>(row, thread % 8 * 8) = make_uint4(0, 0, 0, 0);
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void zero_key_tail(int count, const Stage<Shape>& stage) {
  constexpr int kThreads = 32 * Shape::kPreparers;
  zero_rows(stage.tiles.inputs[0], 4, count, ptx::thread_index() % kThreads, kThreads);
  ptx::fence_async_proxy();
  sync_preparers<Shape>();
}

// By one warp. With a layer, those that convolve the values wait for them.
template <typename Shape>
__device__ __forceinline__ void await_values(const Stage<Shape>& stage, const Lane& lane) {
  if (Shape::kLayer) {
    return;
  }
  const int count = stage.notes.chunk.count;
  stage.notes.values_loaded.wait(stage.phase);
  if (__builtin_expect(count < kChunk, 0)) {
    zero_rows(stage.tiles.values, Shape::kValueGroups, count, lane.index, 32);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
