// The backward is three passes: prepare each chunk, scan each sequence both ways, and then form
// each chunk's gradients. No sum uses atomics, so every run gives the same bits.
#include "cuda/backward/common/work.cuh"
#include "cuda/backward/launch.hpp"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu::backward {
namespace {

Status launch_gradients(const Work& work, const Queue& queue) {
  if (!work.plan.per_channel) {
    return kHasSm90 && work.plan.wgmma ? sm90::launch_scalar_gradients(work, queue)
                                       : sm80::launch_scalar_gradients(work, queue);
  }
  if (kHasSm90 && work.plan.wgmma) {
    DELTARULE_TRY(sm90::launch_channel_gradients(work, queue));
    return work.problem.w.present() ? sm90::launch_write_gate_gradients(work, queue) : Status{};
  }
  return sm80::launch_channel_gradients(work, queue);
}

Status launch_passes(const Problem& problem, const Gradients& gradients, const Queue& queue) {
  Work work{problem, gradients, {}};
  DELTARULE_TRY(make_plan(problem, gradients, queue.chip, queue.workspace, work.plan));
  const bool per_channel = work.plan.per_channel;
  const bool has_chunks = work.plan.chunk_slots > 0;
  if (problem.cu_seqlens.present()) {
    DELTARULE_TRY(launch_list_chunks(work, queue));
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_copy_inputs(work, queue));
    DELTARULE_TRY(per_channel ? launch_prepare_channels(work, queue)
                              : launch_prepare_scalar(work, queue));
  }
  if (problem.sequences > 0) {
    DELTARULE_TRY(kHasSm90 && work.plan.wgmma ? sm90::launch_scan(work, queue)
                                              : sm80::launch_scan(work, queue));
  }
  if (!gradients.needs_states()) {
    return {};
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_gradients(work, queue));
  }
  return launch_sum_gates(work, queue);
}

}  // namespace

Status launch_backward(Problem problem, const Gradients& gradients, Queue queue) {
  if (!problem.has_indices()) {
    return launch_passes(problem, gradients, queue);
  }
  DELTARULE_TRY(launch_screen(problem, true, queue));
  problem.screened = static_cast<const SequenceEntry*>(queue.workspace);
  queue.workspace = static_cast<std::byte*>(queue.workspace) + screen_bytes(problem);
  DELTARULE_TRY(launch_passes(problem, gradients, queue));
  return launch_gradient_fill(problem, gradients, queue);
}

}  // namespace deltarule::detail::gpu::backward
