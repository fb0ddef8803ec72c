#include "plan/decode.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/sequence.hpp"
#include "plan/alignment.hpp"

namespace deltarule::detail {
namespace {

constexpr int32_t kStripWarps = 4;
// How much state is on its way to L2 before the blocks that read it start. More evicts itself.
constexpr int64_t kFirstKiB = 4096;
constexpr int64_t kDirectAheadKiB = 2048;
constexpr int64_t kLayerAheadKiB = 4096;
constexpr int64_t kStripAheadKiB = 8192;
constexpr int64_t kSnapshotAheadKiB = 4096;
// Up to this much state, a call is bound by latency.
constexpr int64_t kSmallKiB = 4096;
constexpr int64_t kLargeKiB = 32768;
// The layer's blocks leave memory idle for longer, and so gain from looking ahead in less.
constexpr int64_t kLargeLayerKiB = 8192;

// Every row starts at a multiple of four elements.
bool is_aligned(const void* data, int32_t dtype, int64_t strides) {
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) / element_bytes(dtype));
  return dtype == 0 || ((first | strides) & 3) == 0;
}

int64_t state_kib(const Problem& problem) {
  return problem.sequences * problem.value_heads * problem.key_dim * problem.value_dim / 256;
}

// The direct kernels sum in another order than the strips do, so invariant mode leaves them out.
bool suits_direct(const Problem& problem) {
  return !problem.invariant && padded_keys(problem.key_dim) == kDirectKeys &&
         is_vectorised(problem);
}

// As far as the host can tell, among the sequences of up to `longest` tokens.
bool has_single_tokens(const Problem& problem, int64_t longest) {
  return problem.cu_seqlens.present() ? problem.tokens <= problem.sequences || longest < INT64_MAX
                                      : problem.tokens == 1;
}

bool stores_states_on_the_way(const Problem& problem) {
  return problem.token_states.present() || problem.checkpoints.present();
}

DirectPlan plan_direct_with(const Problem& problem, int32_t columns) {
  const int32_t strips = ceil_div(problem.value_dim, columns);
  return {.prefetch = plan_prefetch(problem, strips,
                                    problem.serving.has_layer() ? kLayerAheadKiB : kDirectAheadKiB),
          .columns = columns,
          .strips = strips,
          .scale = static_cast<float>(problem.scale),
          .indices = classify_indices(problem),
          .has_indices = problem.has_indices()};
}

}  // namespace

bool is_vectorised(const TokenView& view) {
  return !view.per_channel || is_aligned(view.data, view.dtype,
                                         view.batch_stride | view.token_stride | view.head_stride);
}

bool is_vectorised(const Problem& problem) {
  const auto is_aligned_pool = [&](const StateView* view) {
    const int64_t row_stride =
        problem.state_layout == DELTARULE_STATE_KV ? view->key_stride : view->value_stride;
    return is_aligned(view->data, view->dtype, view->slot_stride | view->head_stride | row_stride);
  };
  const ParameterView& bias = problem.dt_bias;
  const GatedNorm& norm = problem.serving.norm;
  return ((problem.key_dim | problem.value_dim | problem.token_state_stride) & 3) == 0 &&
         problem.key_dim <= kMostVectorisedKeys &&
         std::ranges::all_of(std::array{&problem.q, &problem.k, &problem.v, &problem.g,
                                        &problem.beta, &problem.w, &norm.gate},
                             [](const TokenView* view) { return is_vectorised(*view); }) &&
         std::ranges::all_of(std::array{&problem.initial_state, &problem.final_state,
                                        &problem.token_states, &problem.checkpoints},
                             is_aligned_pool) &&
         (bias.channel_stride == 0 ||
          (bias.channel_stride == 1 && is_aligned(bias.data, bias.dtype, bias.head_stride))) &&
         (!problem.serving.has_layer() ||
          (is_vectorised(problem.out) && is_aligned(norm.weight.data, norm.weight.dtype, 0)));
}

TileShape choose_tile(const Problem& problem) {
  const int32_t keys = padded_keys(problem.key_dim);
  const TileAccess rows =
      problem.state_layout == DELTARULE_STATE_KV ? TileAccess::kKeyRows : TileAccess::kValueRows;
  return {keys, tile_quads(keys), is_vectorised(problem) ? rows : TileAccess::kElements};
}

Indices classify_indices(const Problem& problem) {
  const Serving& serving = problem.serving;
  if (problem.screened != nullptr || !problem.has_indices()) {
    return Indices::kSettled;
  }
  if (problem.write_slots.present() || problem.has_initial_state.present() ||
      stores_states_on_the_way(problem) || serving.parents.present()) {
    return Indices::kAny;
  }
  if (!problem.cu_seqlens.present() && !problem.read_slots.present()) {
    return Indices::kSettled;
  }
  return problem.pools.in_place && problem.sequences <= kMostComparedSequences ? Indices::kPlain
                                                                               : Indices::kAny;
}

Prefetch plan_prefetch(const Problem& problem, int32_t parts, int64_t ahead_kib) {
  const StateView& pool = starting_pool(problem);
  Prefetch prefetch{.bytes = state_run_bytes(problem, pool, parts)};
  if (prefetch.bytes == 0) {
    return prefetch;
  }
  const int64_t head_bytes =
      int64_t{element_bytes(pool.dtype)} * problem.key_dim * problem.value_dim;
  const auto sequences_in = [&](int64_t kib) {
    return static_cast<int32_t>(
        ceil_div(1024 * kib, head_bytes * std::max(problem.value_heads, 1)));
  };
  prefetch.first = static_cast<int32_t>(
      std::min<int64_t>(sequences_in(std::max<int64_t>(kFirstKiB, ahead_kib)), problem.sequences));
  const int64_t large_kib = problem.serving.has_layer() ? kLargeLayerKiB : kLargeKiB;
  prefetch.ahead = state_kib(problem) > large_kib ? sequences_in(ahead_kib) : 0;
  return prefetch;
}

StripPlan plan_strips(const Problem& problem) {
  StripPlan plan;
  plan.tile = choose_tile(problem);
  const int32_t warps_per_head = ceil_div(problem.value_dim, plan.tile.columns());
  // Where every token stores a state, memory is faster in the long runs of a wide block.
  const bool wide = problem.token_states.present() && state_kib(problem) > kLargeKiB;
  plan.warps = std::min(wide ? plan.tile.most_warps() : kStripWarps, warps_per_head);
  plan.strips = ceil_div(warps_per_head, plan.warps);
  // Those stores also need L2.
  plan.prefetch = plan_prefetch(
      problem, plan.strips, problem.token_states.present() ? kSnapshotAheadKiB : kStripAheadKiB);
  plan.record = record_layout(problem.key_dim, plan.warps * plan.tile.columns(),
                              problem.g.per_channel, problem.beta.per_channel);
  plan.shared_bytes = sizeof(float) * plan.warps * plan.record.size;
  plan.indices = classify_indices(problem);
  plan.has_indices = problem.has_indices();
  plan.stores_on_the_way = stores_states_on_the_way(problem) || problem.state_limit > 0;
  return plan;
}

bool prefers_direct(const Problem& problem, int64_t longest) {
  return has_single_tokens(problem, longest) && !stores_states_on_the_way(problem) &&
         suits_direct(problem);
}

DirectPlan plan_direct(const Problem& problem) {
  // Memory is faster in long runs, which a [K, V] state gives only to a wide block.
  const bool wide = problem.state_layout == DELTARULE_STATE_KV && state_kib(problem) > kSmallKiB;
  return plan_direct_with(problem, wide ? kWideColumns : kNarrowColumns);
}

// The narrowest blocks whose cluster fits, with a thread for each channel that they convolve.
DirectLayerPlan plan_direct_layer(const Problem& problem, const Chip& chip) {
  if (!chip.has_clusters || problem.qk_heads == 0 || problem.value_heads == 0) {
    return {};
  }
  const int32_t widest = problem.state_layout == DELTARULE_STATE_KV ? kWideColumns : kWidestColumns;
  // Every block activates all of a head's per-channel gates, so a small batch wants fewer blocks.
  const bool shares_gates = problem.g.per_channel && problem.state_layout == DELTARULE_STATE_VK &&
                            problem.value_dim > kWideColumns &&
                            state_kib(problem) <= 2 * kLargeLayerKiB;
  const int32_t narrowest = shares_gates ? kWideColumns : plan_direct(problem).columns;
  for (int32_t columns = narrowest; columns <= widest; columns *= 2) {
    const int64_t blocks =
        int64_t{problem.value_heads / problem.qk_heads} * ceil_div(problem.value_dim, columns);
    const int64_t channels = ceil_div(int64_t{2} * problem.key_dim, blocks);
    if (blocks <= kLargestCluster &&
        columns + channels <= int64_t{kDirectThreadsPerColumn} * columns) {
      return {plan_direct_with(problem, columns), static_cast<int32_t>(blocks),
              static_cast<int32_t>(channels),
              !stores_states_on_the_way(problem) &&
                  (problem.cu_seqlens.present() || problem.tokens == 1)};
    }
  }
  return {};
}

bool prefers_direct_layer(const Problem& problem, const Chip& chip, int64_t longest) {
  if (!problem.serving.convolution.present() || problem.serving.logs_or_branches() ||
      !has_single_tokens(problem, longest) || !suits_direct(problem)) {
    return false;
  }
  // Other sizes of cluster pack the chip so badly that three kernels run a large batch faster.
  const auto blocks = static_cast<uint32_t>(plan_direct_layer(problem, chip).cluster_blocks);
  return std::has_single_bit(blocks) ||
         (blocks > 0 && (longest < INT64_MAX || state_kib(problem) <= 2 * kLargeKiB));
}

}  // namespace deltarule::detail
