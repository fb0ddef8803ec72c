// The scan with Hopper's own instructions. It reads the same records as the portable one.
#pragma once

#include "cuda/prefill/two_pass/scan/sm90/state_warps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/tma_warps.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/tensor_map.hpp"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

template <typename Element, int kPanels>
inline constexpr int kMostWarps = most_groups(kPanels* kPlanes<Element>) * kGroupStrips + kTmaWarps;

template <typename Element, int kPanels>
__global__ __launch_bounds__(32 * kMostWarps<Element, kPanels>,
                             1) void scan_with_wgmma(const __grid_constant__ TensorMaps maps,
                                                     const __grid_constant__ Problem problem,
                                                     const __grid_constant__ Workspace workspace) {
  const ScanShape& shape = workspace.scan;
  ptx::wait_for_prior_grid();
  if (problem.stepped_length >= 0) {
    ptx::allow_next_grid();
  }
  const ScanTask task = task_of_block(problem, workspace, piece_of_block(workspace));
  if (task.sequence.skipped) {
    return;
  }
  if (thread_index() < shape.stages) {
    StageHead& head = RingStage(shape, thread_index()).head();
    head.loaded.init(1);
    head.computed.init(32 * shape.strips);
    head.stored.init(32);
    head.slice = task.slice(problem, shape);
    ptx::fence_async_proxy();
  }
  __syncthreads();  // the stages' barriers are ready
  const int32_t chunk = task.first_chunk(workspace);
  const int warp = uniform(warp_index());
  if (warp < shape.strips) {
    carry_state<Element, kPanels>(problem, shape, task.sequence.read_slot, warp);
  } else if (warp > shape.strips) {
    store_chunks(problem, shape, maps, task.slice(problem, shape));
  } else if (lane_index() == 0) {
    load_chunks<kPanels * kPlanes<Element>>(problem, workspace, maps, task, chunk);
  }
}

inline Status describe_tensors(TensorMaps& maps, const Problem& problem,
                               const Workspace& workspace) {
  const auto describe = [&problem](CUtensorMap& map, const TokenView& view, int channels,
                                   const char* name) {
    return view.present() ? describe_tiles(map, view, problem, channels, kChunk, name) : Status{};
  };
  const int key_channels = workspace.scan.splits_rows ? 2 * workspace.scan.keys() : problem.key_dim;
  DELTARULE_TRY(describe(maps.erasing_keys, workspace.erasing_keys, key_channels, "k"));
  DELTARULE_TRY(describe(maps.queries, workspace.queries, key_channels, "q"));
  DELTARULE_TRY(describe(maps.writing_keys, workspace.writing_keys, key_channels, "k"));
  DELTARULE_TRY(describe(maps.values, problem.v, problem.value_dim, "v"));
  DELTARULE_TRY(describe(maps.write_gates, problem.w, problem.value_dim, "w"));
  return describe(maps.outputs, problem.out, problem.value_dim, "out");
}

template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  const ScanShape& shape = workspace.scan;
  TensorMaps maps = {};
  DELTARULE_TRY(describe_tensors(maps, problem, workspace));
  auto* kernel =
      shape.keys() == kPanelKeys ? scan_with_wgmma<Element, 1> : scan_with_wgmma<Element, 2>;
  if constexpr (!kIsFloat<Element>) {
    kernel = shape.keys() > 2 * kPanelKeys ? scan_with_wgmma<Element, 4> : kernel;
  }
  return gpu::launch(kernel, scan_grid(problem, workspace), queue, maps, problem, workspace);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
