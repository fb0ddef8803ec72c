// The backward is three passes: prepare each chunk, scan each sequence both ways, and then form
// each chunk's gradients. No sum uses atomics, so every run gives the same bits.
#include "cuda/backward/common/work.cuh"
#include "cuda/backward/launch.hpp"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu {
namespace {

Status launch_gradients(const backward::Work& work, const Queue& queue) {
  if (!work.plan.per_channel) {
    return work.plan.wide ? launch_stretch_gradients(work, queue)
                          : launch_scalar_gradients(work, queue);
  }
  if (!work.plan.wide) {
    return launch_channel_gradients(work, queue);
  }
  DELTARULE_TRY(launch_wide_channel_gradients(work, queue));
  return work.problem.w.present() ? launch_write_gate(work, queue) : Status{};
}

Status launch_passes(const Problem& problem, const Gradients& gradients, deltarule_isa isa,
                       const Queue& queue) {
  backward::Work work{problem, gradients, {}};
  DELTARULE_TRY(
      backward::make_plan(problem, gradients, queue.chip, isa, queue.workspace, work.plan));
  const bool per_channel = work.plan.per_channel;
  const bool has_chunks = work.plan.chunk_slots > 0;
  if (problem.cu_seqlens.present()) {
    DELTARULE_TRY(launch_index(work, queue));
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_copies(work, queue));
    DELTARULE_TRY(per_channel ? launch_channel_prepare(work, queue)
                              : launch_scalar_prepare(work, queue));
  }
  if (problem.sequences > 0) {
    DELTARULE_TRY(work.plan.wide ? launch_wide_scans(work, queue) : launch_scans(work, queue));
  }
  if (!gradients.needs_states()) {
    return {};
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_gradients(work, queue));
  }
  return launch_sums(work, queue);
}

}  // namespace

Status launch_backward(Problem problem, const Gradients& gradients, deltarule_isa isa, Queue queue) {
  if (!problem.has_indices()) {
    return launch_passes(problem, gradients, isa, queue);
  }
  DELTARULE_TRY(launch_screen(problem, true, queue));
  problem.screened = static_cast<const SequenceEntry*>(queue.workspace);
  queue.workspace = static_cast<std::byte*>(queue.workspace) + screen_bytes(problem);
  DELTARULE_TRY(launch_passes(problem, gradients, isa, queue));
  return launch_gradient_fill(problem, gradients, queue);
}

}  // namespace deltarule::detail::gpu
