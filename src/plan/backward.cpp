#include "plan/backward.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "plan/workspace.hpp"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kMostStages = 4;

// Hands out the workspace. What only the scans read may instead borrow a dense gradient, since
// those are written after the scans.
class Arena {
 public:
  Arena(const Problem& problem, const Gradients& gradients, void* workspace)
      : parts_(workspace),
        loans_{loan_of(problem, gradients.q), loan_of(problem, gradients.k),
               loan_of(problem, gradients.g)} {}

  template <typename Element>
  Element* take(int64_t count) {
    return static_cast<Element*>(parts_.take_bytes(count * sizeof(Element)));
  }

  TokenView take_floats_like(const Problem& problem, const TokenView& like, int32_t channels) {
    return parts_.take_rows(problem, like, channels, DELTARULE_F32);
  }

  template <typename Element>
  Element* take_for_scans(int64_t count) {
    const size_t bytes = Workspace::aligned(count * sizeof(Element));
    for (Loan& loan : loans_) {
      if (bytes <= loan.bytes) {
        loan.bytes -= bytes;
        return reinterpret_cast<Element*>(loan.start +
                                          loan.bytes);  // NOLINT(performance-no-int-to-ptr)
      }
    }
    return take<Element>(count);
  }

  [[nodiscard]] size_t used() const { return parts_.used(); }

 private:
  struct Loan {
    uintptr_t start = 0;
    size_t bytes = 0;
  };

  static Loan loan_of(const Problem& problem, const TokenView& view) {
    const auto start = reinterpret_cast<uintptr_t>(view.data);
    const int64_t row = int64_t{view.heads} * problem.key_dim;
    const bool dense = view.per_channel && view.head_stride == problem.key_dim &&
                       view.token_stride == row && view.batch_stride == problem.tokens * row;
    if (!dense || start % kWorkspaceAlignment != 0) {
      return {};
    }
    const size_t bytes = problem.batch * problem.tokens * row * element_bytes(view.dtype);
    return {start, bytes - bytes % kWorkspaceAlignment};
  }

  Workspace parts_;
  std::array<Loan, 3> loans_;
};

int stages_that_fit(const Chip& chip, int stage_bytes) {
  return std::min(kMostStages, chip.shared_bytes / stage_bytes);
}

static_assert(GradientShape{3, false}.shared_bytes(1) <= kLeastSharedBytes &&
              GradientShape{3, true}.shared_bytes(1) <= kLeastSharedBytes);

// A bf16 layer's q and k may be fp16.
int planes_for(const Problem& problem) {
  if (problem.v.dtype == DELTARULE_BF16) {
    return 1;
  }
  return problem.v.dtype == DELTARULE_F32 ? 3 : 2;
}

// Sets the planes and the scan's shape. Shapes that do not fit take the one general scan.
void choose_scan(const Problem& problem, const Chip& chip, Plan& plan) {
  plan.planes = planes_for(problem);
  const int keys = problem.key_dim <= 128 ? 128 : 256;
  const auto stages = [&](int warps) {
    return stages_that_fit(chip,
                           ScanStage(plan.planes, keys, warps * kBlock, plan.per_channel).bytes);
  };
  if (problem.key_dim > (plan.planes == 1 ? 256 : 128) || stages(4) == 0) {
    plan.planes = std::max(plan.planes, 2);
    plan.scan = {
        0, 4, stages_that_fit(chip, ScanStage(plan.planes, 0, 4 * kBlock, plan.per_channel).bytes)};
    return;
  }
  // Wide blocks load the keys half as often, but narrow ones may be needed to fill the chip.
  const int64_t narrow_blocks =
      2 * problem.sequences * problem.value_heads * ceil_div(plan.value_blocks, 4);
  const bool wide = plan.planes * keys == 128 && plan.value_blocks > 4 &&
                    narrow_blocks > chip.multiprocessors && stages(8) > 1;
  const int warps = wide ? 8 : 4;
  plan.scan = {keys, warps, stages(warps)};
}

Status choose_gradient_stages(const Problem& problem, const Chip& chip, Plan& plan) {
  const GradientShape shape{plan.planes, plan.per_channel};
  plan.spans = ceil_div(problem.key_dim, shape.span());
  plan.gradient_stages = kMostStages;
  while (plan.gradient_stages > 0 && shape.shared_bytes(plan.gradient_stages) > chip.shared_bytes) {
    --plan.gradient_stages;
  }
  if (plan.gradient_stages == 0) {
    return {DELTARULE_UNSUPPORTED, "context.device_index: expected a GPU with " +
                                       std::to_string(shape.shared_bytes(1)) +
                                       " bytes of shared memory a block, got less"};
  }
  return {};
}

bool is_ready(const TokenView& view, int32_t columns, const Plan& plan) {
  // TMA takes only positive strides, and RowMap only token strides that it can wrap.
  const bool rises = std::min({view.batch_stride, view.token_stride, view.head_stride}) > 0 &&
                     view.token_stride < int64_t{1} << 32;
  return plan.planes == 1 && (rises || !plan.wgmma) && element_bytes(view.dtype) == 2 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         (columns | view.batch_stride | view.token_stride | view.head_stride) % kPiece == 0;
}

bool suits_hopper(const Problem& problem, const Gradients& gradients, const Chip& chip,
                  const Plan& plan) {
  if (!chip.has_wgmma || plan.planes != 1 || problem.key_dim > kTileChannels ||
      problem.tokens > INT32_MAX / 2) {
    return false;
  }
  Plan hopper;
  hopper.wgmma = true;
  const auto in_tiles = [&hopper](const TokenView& view, int32_t columns) {
    return !view.present() || is_ready(view, columns, hopper);
  };
  const int32_t keys = problem.key_dim;
  if (!in_tiles(gradients.q, keys) || !in_tiles(gradients.k, keys) ||
      !in_tiles(gradients.v, problem.value_dim)) {
    return false;
  }
  const int32_t heads = problem.value_heads;
  if (!plan.per_channel) {
    // dq and dk are summed in bf16, which stays within the bound for this many terms.
    constexpr int64_t kMostItemUnits = 4;
    const int64_t units = int64_t{heads} * ceil_div(problem.value_dim, kTileChannels);
    return keys > kTileChannels / 4 && units <= kMostItemUnits * problem.qk_heads;
  }
  const bool takes_beta =
      !problem.beta.per_channel || (problem.beta_activation == DELTARULE_BETA_IDENTITY &&
                                    in_tiles(problem.beta, keys) && in_tiles(gradients.beta, keys));
  return keys == kTileChannels && problem.value_dim <= kTileChannels && problem.qk_heads == heads &&
         problem.g.per_channel && takes_beta && in_tiles(problem.q, keys) &&
         in_tiles(problem.k, keys);
}

void use_wgmma(const Problem& problem, const Chip& chip, Plan& plan) {
  const int32_t value_spans = ceil_div(problem.value_dim, kTileChannels);
  plan.wgmma = true;
  plan.spans = value_spans;
  plan.key_blocks = kTileChannels / kBlock;
  plan.value_blocks = value_spans * kTileChannels / kBlock;
  // Two warpgroups share the keys, but one to a block may be needed to fill the chip.
  const int64_t wide_blocks = int64_t{2} * problem.value_heads * value_spans;  // of a sequence
  const int64_t halves = 2 * wide_blocks * problem.sequences;
  plan.scan = {.keys = kTileChannels, .warps = halves > chip.multiprocessors ? 8 : 4};
  if (plan.scan.warps == 8 && problem.cu_seqlens.present() &&
      2 * wide_blocks <= chip.multiprocessors) {
    plan.scan.halving_share =
        static_cast<float>(wide_blocks) / static_cast<float>(chip.multiprocessors);
  }
  if (!plan.per_channel) {
    plan.stretch_chunks = 2;
    plan.item_units = problem.value_heads / std::max(problem.qk_heads, 1) * value_spans;
  }
}

Rows new_rows(const Problem& problem, const Plan& plan, int32_t heads, int32_t channels,
              bool for_scans, Arena& arena) {
  Rows rows;
  rows.columns = ceil_div(channels, kPiece) * kPiece;
  rows.plane_stride = rows.columns;
  rows.head_stride = plan.planes * rows.plane_stride;
  rows.token_stride = heads * rows.head_stride;
  rows.batch_stride = problem.tokens * rows.token_stride;
  const int64_t count = problem.batch * rows.batch_stride;
  rows.data = for_scans ? arena.take_for_scans<uint16_t>(count) : arena.take<uint16_t>(count);
  return rows;
}

Rows input_rows(const Problem& problem, const Plan& plan, const TokenView& view, int32_t channels,
                Arena& arena) {
  if (is_ready(view, channels, plan)) {
    return rows_in_place(view, channels);
  }
  Rows rows = new_rows(problem, plan, view.heads, channels, false, arena);
  rows.is_copy = true;
  return rows;
}

GateTarget gate_target(const Problem& problem, const TokenView& gradient, int32_t width,
                       Arena& arena) {
  if (!gradient.present() ||
      (gradient.heads == problem.value_heads && (gradient.per_channel || width == 1))) {
    return {gradient, 0};
  }
  const TokenView each_head{.heads = problem.value_heads, .per_channel = true};
  return {arena.take_floats_like(problem, each_head, width), width};
}

// The norm may hide nearly all of a row's gradient, and what is left would drown in its rounding.
TokenView unprojected(const Problem& problem, const Plan& plan, const TokenView& gradient,
                      Arena& arena) {
  const bool is_rounded = gradient.present() && problem.q.dtype != DELTARULE_F32;
  if (is_rounded && problem.l2_norm && !plan.wgmma) {
    return arena.take_floats_like(problem, gradient, ceil_div(problem.key_dim, kPiece) * kPiece);
  }
  return gradient;
}

void place_scan_inputs(const Problem& problem, const Gradients& gradients, Plan& plan,
                       Arena& arena) {
  const int64_t records = plan.chunk_slots * problem.value_heads;
  if (problem.cu_seqlens.present()) {
    plan.chunks = arena.take<Chunk>(plan.chunk_slots + plan.chunk_slots / 2);  // with their order
    plan.sequence_order = arena.take<int32_t>(problem.sequences + 1);
  }
  if (plan.per_channel) {
    for (Rows* rows : {&plan.query, &plan.key, &plan.erase}) {
      *rows = new_rows(problem, plan, problem.value_heads, problem.key_dim, true, arena);
    }
  } else {
    plan.query = input_rows(problem, plan, problem.q, problem.key_dim, arena);
    plan.erase = plan.key = input_rows(problem, plan, problem.k, problem.key_dim, arena);
  }
  plan.d_out = input_rows(problem, plan, gradients.out, problem.value_dim, arena);
  plan.inverses = arena.take_for_scans<std::byte>(records * triangle_bytes(kInversePlanes));
  plan.attention = arena.take_for_scans<std::byte>(records * triangle_bytes(plan.planes));
  plan.scan_scales = arena.take_for_scans<float>(records * plan.scan_scale_count());
  plan.gates = arena.take<TokenGates>(records);
}

void place_gradient_inputs(const Problem& problem, const Gradients& gradients, Plan& plan,
                           Arena& arena) {
  const int64_t records = plan.chunk_slots * problem.value_heads;
  const int32_t keys = problem.key_dim;
  const int32_t values = problem.value_dim;
  plan.value = input_rows(problem, plan, problem.v, values, arena);
  plan.update = new_rows(problem, plan, problem.value_heads, values, false, arena);
  plan.d_residual = is_ready(gradients.v, values, plan)
                        ? rows_in_place(gradients.v, values)
                        : new_rows(problem, plan, problem.value_heads, values, false, arena);
  plan.states = arena.take<std::byte>(records / plan.stretch_chunks * plan.state_bytes());
  plan.adjoints = arena.take<std::byte>(records / plan.stretch_chunks * plan.state_bytes());

  plan.d_query = unprojected(problem, plan, gradients.q, arena);
  plan.d_key = unprojected(problem, plan, gradients.k, arena);
  plan.d_g = gate_target(problem, gradients.g, plan.per_channel ? keys : plan.spans, arena);
  plan.d_beta =
      gate_target(problem, gradients.beta, problem.beta.per_channel ? keys : plan.spans, arena);
  plan.d_w = gate_target(problem, gradients.w, values, arena);
  if (gradients.wants_parameters()) {
    plan.parameter_parts = plan.per_channel ? (plan.wgmma ? 2 : kChunkBlocks) * keys : plan.spans;
    plan.d_a_log = arena.take<float>(records * plan.parameter_parts);
    plan.d_dt_bias = arena.take<float>(records * plan.parameter_parts);
  }
}

}  // namespace

Rows rows_in_place(const TokenView& view, int32_t columns) {
  return {.data = static_cast<uint16_t*>(view.data),
          .batch_stride = view.batch_stride,
          .token_stride = view.token_stride,
          .head_stride = view.head_stride,
          .columns = columns};
}

const char* kernel_name(const Plan& plan) {
  if (plan.wgmma) {
    return "sm90_backward";
  }
  return plan.planes == 1 ? "sm80_backward" : "sm80_backward_split";
}

Status make_plan(const Problem& problem, const Gradients& gradients, const Chip& chip,
                 void* workspace, Plan& plan) {
  plan.per_channel = problem.variant != Variant::kScalar;
  plan.key_blocks = ceil_div(problem.key_dim, kBlock);
  plan.value_blocks = ceil_div(problem.value_dim, kBlock);
  choose_scan(problem, chip, plan);
  DELTARULE_TRY(choose_gradient_stages(problem, chip, plan));
  if (suits_hopper(problem, gradients, chip, plan)) {
    use_wgmma(problem, chip, plan);
  }

  // A packed sequence's stretches start at its first row's plus its index, so none collide.
  const int64_t stretch = int64_t{plan.stretch_chunks} * kChunk;
  plan.chunk_slots =
      plan.stretch_chunks * (problem.cu_seqlens.present()
                                 ? problem.tokens / stretch + problem.sequences
                                 : problem.batch * ceil_div(problem.tokens, stretch));
  constexpr int64_t kMostRecords = INT32_MAX / 16;
  if (std::max(plan.chunk_slots, problem.sequences) * problem.value_heads > kMostRecords) {
    return {DELTARULE_UNSUPPORTED, "v: expected at most 2^27 chunks over all heads, got more"};
  }

  Arena arena(problem, plan.borrows_gradients ? gradients : Gradients{}, workspace);
  place_scan_inputs(problem, gradients, plan, arena);
  if (gradients.needs_states()) {
    place_gradient_inputs(problem, gradients, plan, arena);
  }
  plan.workspace_bytes = arena.used();
  return {};
}

}  // namespace deltarule::detail::gpu::backward
