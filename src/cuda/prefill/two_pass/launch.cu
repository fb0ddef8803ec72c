// The two-pass prefill: list the chunks, prepare them all in parallel, then scan each sequence.
// Before the scan of sequences that are cut, summarise their pieces and chain the summaries.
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

Pieces lay_out_pieces(const Problem& problem, const Plan& plan, std::byte* memory) {
  Pieces pieces;
  pieces.count = static_cast<int32_t>(problem.sequences);
  pieces.tokens = static_cast<int32_t>(problem.tokens);
  if (!plan.cuts.may_cut()) {
    return pieces;
  }
  pieces.model = plan.cuts.model;
  if (plan.indexed) {
    pieces.table = reinterpret_cast<Piece*>(memory + plan.piece_table);
    pieces.count += pieces.model.capacity;
  } else {
    pieces.ways = Divisor(plan.cuts.ways);
    pieces.count *= plan.cuts.ways;
    pieces.tokens = ceil_div(pieces.tokens, plan.cuts.ways * kChunk) * kChunk;
  }
  pieces.summaries = summary_view(problem, plan.cuts);
  pieces.summaries.data = memory + plan.summaries;
  pieces.starts = start_view(problem, plan.cuts);
  pieces.starts.data = memory + plan.starts;
  return pieces;
}

Workspace lay_out(const Problem& problem, const Plan& plan, std::byte* memory) {
  Workspace workspace;
  workspace.scan = plan.scan;
  workspace.pieces = lay_out_pieces(problem, plan, memory);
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
  workspace.slices = Divisor(plan.scan.slices);
  workspace.value_heads = Divisor(problem.value_heads);
  workspace.key_head = HeadMap(workspace.queries);
  workspace.write_gate_head = HeadMap(problem.w);
  return workspace;
}

template <typename Element>
Status summarise(Problem problem, Workspace workspace, const CutPlan& cuts, const Queue& queue) {
  problem.state_layout = DELTARULE_STATE_KV;
  workspace.scan = cuts.summary;
  workspace.slices = Divisor(cuts.summary.slices);
  workspace.pieces.count = cuts.model.capacity;
  return sm80::launch_scan<Element>(problem, workspace, queue);
}

template <typename Element>
Status prepare_and_scan(const Problem& problem, const Workspace& workspace, const CutPlan& cuts,
                        const Queue& queue) {
  DELTARULE_TRY(launch_prepare<Element>(problem, workspace, queue));
  if (cuts.may_cut()) {
    DELTARULE_TRY(summarise<Element>(problem, workspace, cuts, queue));
    DELTARULE_TRY(launch_chain(problem, workspace.pieces, queue));
  }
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
    return prepare_and_scan<float>(problem, workspace, plan.cuts, queue);
  }
  return problem.q.dtype == DELTARULE_BF16
             ? prepare_and_scan<Bf16>(problem, workspace, plan.cuts, queue)
             : prepare_and_scan<Half>(problem, workspace, plan.cuts, queue);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
