// The two-pass prefill: list the chunks, prepare them all in parallel, then scan each sequence.
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

// Decayed rows belong to value heads, and split ones to q/k heads.
TokenView operand_rows(const Problem& problem, const Plan& plan, std::byte* memory, size_t index) {
  const bool split = plan.scan.splits_rows;
  return {.data = memory + plan.operands + index * plan.operand_bytes,
          .batch_stride = problem.tokens * plan.operand_keys,
          .token_stride = plan.operand_keys,
          .head_stride = problem.batch * problem.tokens * plan.operand_keys,
          .heads = split ? problem.k.heads : problem.value_heads,
          .head_divisor = split ? problem.k.head_divisor : 1,
          .dtype = split ? DELTARULE_F16 : problem.q.dtype,
          .per_channel = true};
}

Workspace lay_out(const Problem& problem, const Plan& plan, std::byte* memory) {
  Workspace workspace;
  workspace.scan = plan.scan;
  workspace.chunks = static_cast<int32_t>(plan.chunks);
  workspace.siblings = plan.siblings;
  workspace.team = plan.team;
  workspace.records = memory;
  if (plan.indexed) {
    workspace.chunk_table = reinterpret_cast<ChunkRows*>(memory + plan.chunk_table);
    workspace.first_chunks = reinterpret_cast<int32_t*>(memory + plan.first_chunks);
  }
  if (plan.chunk_slabs > 0) {
    workspace.slabs = reinterpret_cast<SplitSlab*>(memory + plan.operands);
    workspace.chunk_slabs = plan.chunk_slabs;
  }
  const bool prepared = problem.variant != Variant::kScalar || plan.scan.splits_rows;
  workspace.erasing_keys = prepared ? operand_rows(problem, plan, memory, 0) : problem.k;
  workspace.queries = prepared ? operand_rows(problem, plan, memory, 1) : problem.q;
  if (problem.variant != Variant::kScalar) {
    workspace.writing_keys = operand_rows(problem, plan, memory, 2);
  }
  return workspace;
}

template <typename Element>
Status prepare_and_scan(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  DELTARULE_TRY(launch_prepare<Element>(problem, workspace, queue));
  return kHasSm90 && workspace.scan.wgmma ? sm90::launch_scan<Element>(problem, workspace, queue)
                                          : sm80::launch_scan<Element>(problem, workspace, queue);
}

}  // namespace

Status launch_prefill(const Problem& problem, const Plan& plan, const Queue& queue) {
  const Workspace workspace = lay_out(problem, plan, static_cast<std::byte*>(queue.workspace));
  if (plan.indexed) {
    DELTARULE_TRY(launch_list_chunks(problem, workspace, queue));
  }
  if (problem.q.dtype == DELTARULE_F32) {
    return prepare_and_scan<float>(problem, workspace, queue);
  }
  return problem.q.dtype == DELTARULE_BF16 ? prepare_and_scan<Bf16>(problem, workspace, queue)
                                           : prepare_and_scan<Half>(problem, workspace, queue);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
