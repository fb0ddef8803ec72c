// The two warps of a wgmma scan block that drive TMA.
#pragma once

#include "cuda/prefill/two_pass/scan/slice.cuh"
#include "cuda/prefill/two_pass/scan/sm90/pipeline.cuh"
#include "cuda/prefill/two_pass/segments.cuh"
#include "cuda/ptx/tma.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

// Where a block's rows of one tensor start, in TMA's coordinates.
struct BoxOrigin {
  int4 first;
  int panel_channels;

  __device__ __forceinline__ BoxOrigin(const TokenView& view, const Slice& slice, int channel)
      : first{channel, static_cast<int>(slice.first_row), view.head_of(slice.head),
              static_cast<int>(slice.batch)},
        panel_channels(view.dtype == DELTARULE_F32 ? kPanelRowBytes / 4 : kPanelRowBytes / 2) {}

  [[nodiscard]] __device__ __forceinline__ int4 at(int position, int panel) const {
    return {first.x + panel * panel_channels, first.y + position, first.z, first.w};
  }
};

// One thread's work. `chunk` is the sequence's first. A box may run into the next sequence's rows.
template <int kPanels>
__device__ __forceinline__ void load_chunks(const Problem& problem, const Workspace& workspace,
                                            const TensorMaps& maps, const ScanTask& task,
                                            int32_t chunk) {
  const ScanShape& shape = workspace.scan;
  const StageLayout& layout = shape.stage;
  const Slice slice = task.slice(problem, shape);
  const BoxOrigin keys(workspace.erasing_keys, slice, 0);
  const BoxOrigin queries(workspace.queries, slice, 0);
  const BoxOrigin values(problem.v, slice, slice.first_column);
  const BoxOrigin write_gates(problem.w, slice, slice.first_column);
  const int bytes = shape.record_bytes() + layout.bytes - layout.erasing_keys;
  const int64_t record_step = int64_t{problem.value_heads} * shape.record_bytes();
  const std::byte* record =
      workspace.records + chunk * record_step + int64_t{slice.head} * shape.record_bytes();

  RingStage stage(shape);
  const auto post = [&stage](const Note& note) {
    stage.head().stored.wait(stage.phase() - 1);
    stage.head().note = note;
  };
  const auto load = [&stage](const CUtensorMap& map, const BoxOrigin& origin, int offset,
                             int position, int panel) {
    ptx::load_box(stage.panels(offset).address(panel), map, origin.at(position, panel),
                  stage.head().loaded);
  };
  for (Segment segment; advance(problem, task.index, task.length(), segment);) {
#pragma unroll 1
    for (int position = segment.begin; position < segment.end; position += kChunk) {
      const int left = segment.end - position;
      post({left <= kChunk ? segment.checkpoint_slot : -1, position, min(left, kChunk)});
      stage.head().loaded.expect_bytes(bytes);
      ptx::load_bytes(&stage.record(), record, shape.record_bytes(), stage.head().loaded);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        load(maps.erasing_keys, keys, layout.erasing_keys, position, panel);
        load(maps.queries, queries, layout.queries, position, panel);
        if (workspace.writing_keys.present()) {
          load(maps.writing_keys, keys, layout.writing_keys, position, panel);
        }
      }
#pragma unroll 1
      for (int panel = 0; panel * kPanelRowBytes < layout.value_bytes; ++panel) {
        load(maps.values, values, layout.values, position, panel);
      }
#pragma unroll 1
      for (int panel = 0; panel * kPanelRowBytes < layout.write_gate_bytes; ++panel) {
        load(maps.write_gates, write_gates, layout.write_gates, position, panel);
      }
      stage.head().loaded.arrive();
      stage = stage.next();
      record += record_step;
    }
  }
  post({task.sequence.write_slot, 0, 0});
  stage.head().loaded.arrive();
}

// A box would overwrite the rows after a short chunk, so the lanes store those.
__device__ __forceinline__ void store_short_chunk(const Panels& outputs, const Rows& rows,
                                                  int tokens) {
  constexpr int kRowLanes = 8;
#pragma unroll 1
  for (int byte = lane_index() % kRowLanes * 16; byte < rows.width; byte += kRowLanes * 16) {
#pragma unroll 2
    for (int row = lane_index() / kRowLanes; row < tokens; row += 32 / kRowLanes) {
      *reinterpret_cast<uint4*>(rows.row(row) + byte) = outputs.at<uint4>(row, byte);
    }
  }
  ptx::fence_async_proxy();
}

__device__ __forceinline__ void store_chunks(const Problem& problem, const ScanShape& shape,
                                             const TensorMaps& maps, const Slice& slice) {
  const BoxOrigin origin(problem.out, slice, slice.first_column);
#pragma unroll 1
  for (RingStage stage(shape);; stage = stage.next()) {
    stage.head().computed.wait(stage.phase());
    const Note note = stage.head().note;
    if (note.tokens == 0) {
      return;
    }
    ptx::fence_async_proxy();
    if (note.tokens < kChunk) {
      store_short_chunk(stage.values(), slice.value_rows(problem.out, note.position), note.tokens);
    } else if (lane_index() == 0) {
#pragma unroll 1
      for (int panel = 0; panel * kPanelRowBytes < shape.stage.value_bytes; ++panel) {
        ptx::store_box(maps.outputs, origin.at(note.position, panel),
                       stage.values().address(panel));
      }
      ptx::wait_box_stores();
    }
    stage.head().stored.arrive();
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
