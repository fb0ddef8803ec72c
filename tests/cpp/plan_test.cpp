// The GPU planner is plain C++, so these need no GPU.
#include "api/checks.hpp"
#include "plan/backward_rounds.hpp"
#include "plan/decode_heads.hpp"
#include "plan/forward.hpp"
#include "support.hpp"

namespace deltarule::test {
namespace {

using detail::Chip;

constexpr Chip kH100{132, 227 * 1024, true, true, true};
constexpr Chip kA100{108, 163 * 1024};
constexpr Chip kRtx4090{128, 99 * 1024};
constexpr Chip kRtx5090{170, 99 * 1024, true, true};

// Qwen3.5's heads in bf16, with no memory behind them.
Args qwen(int64_t batch, int64_t tokens, int64_t dim = 128) {
  const View<Bfloat16, 4> keys(nullptr, {batch, tokens, 16, dim});
  const View<Bfloat16, 4> values(nullptr, {batch, tokens, 32, dim});
  Args args(keys, keys, values, values);
  args.g = args.beta = View<float, 3>(nullptr, {batch, tokens, 32});
  return args;
}

Args packed(int64_t sequences, int64_t tokens) {
  Args args = qwen(1, tokens);
  args.cu_seqlens = View<int32_t, 1>(nullptr, {sequences + 1});
  return args;
}

detail::Problem checked(const Args& args) {
  detail::Problem problem;
  detail::Regions regions;
  EXPECT_EQ(detail::check_tokens(args, problem, regions).message, "");
  EXPECT_EQ(detail::check_results(args, problem, regions).message, "");
  EXPECT_EQ(detail::check_states(args, problem, regions).message, "");
  detail::ServingArgs copies;
  EXPECT_EQ(detail::check_serving(args, copies, problem, regions).message, "");
  return problem;
}

// The kernel's name, or the refusal.
std::string kernel_for(const Args& args, const Chip& chip, deltarule_isa isa = DELTARULE_ISA_BEST) {
  deltarule_context context{};
  context.isa = isa;
  detail::ForwardPlan plan;
  const detail::Status status =
      plan_forward(checked(args), limited(chip, context),
                   static_cast<deltarule_algorithm>(args.algorithm), plan);
  return status.ok() ? kernel_name(plan) : status.message;
}

Args forced(Args args, deltarule_algorithm algorithm) {
  args.algorithm = algorithm;
  return args;
}

TEST(Plan, ShortInputsStep) {
  EXPECT_EQ(kernel_for(qwen(1, 1), kH100), "cuda_step");
  EXPECT_EQ(kernel_for(qwen(64, 4), kA100), "cuda_step");
  EXPECT_EQ(kernel_for(packed(256, 256), kH100), "cuda_step");
  EXPECT_EQ(kernel_for(forced(qwen(1, 8192), DELTARULE_ALGORITHM_RECURRENT), kH100), "cuda_step");
}

TEST(Plan, InputsWithoutTokensStepEvenIfChunksAreForced) {
  EXPECT_EQ(kernel_for(forced(qwen(3, 0), DELTARULE_ALGORITHM_CHUNKED), kH100), "cuda_step");
  EXPECT_EQ(kernel_for(forced(packed(0, 100), DELTARULE_ALGORITHM_CHUNKED), kH100), "cuda_step");
}

TEST(Plan, AStatePerTokenSteps) {
  Args args = qwen(1, 512);
  args.token_states = View<float, 5>(nullptr, {1, 512, 32, 128, 128});
  EXPECT_EQ(kernel_for(args, kH100), "cuda_step");
  EXPECT_EQ(kernel_for(forced(args, DELTARULE_ALGORITHM_CHUNKED), kH100),
            "algorithm: expected auto or recurrent with token_states, got chunked");
}

TEST(Plan, TheReferenceIsRefusedOnAGpu) {
  EXPECT_EQ(kernel_for(forced(qwen(1, 1), DELTARULE_ALGORITHM_REFERENCE), kH100),
            "algorithm: expected auto, recurrent or chunked on a GPU, got reference");
}

TEST(Plan, InvariantModeIgnoresTheBatch) {
  const auto invariant_kernel = [](Args args) {
    args.flags |= DELTARULE_INVARIANT;
    return kernel_for(args, kH100);
  };
  const std::string alone = invariant_kernel(qwen(1, 3));
  EXPECT_EQ(invariant_kernel(qwen(500, 3)), alone);
  EXPECT_EQ(invariant_kernel(packed(2, 30000)), alone);
  EXPECT_EQ(invariant_kernel(packed(300, 302)), alone);
}

TEST(Plan, MmaTakesEveryOtherLongInput) {
  EXPECT_EQ(kernel_for(qwen(1, 8192), kH100, DELTARULE_ISA_SM80), "sm80_chunked");
  for (const Chip& chip : {kA100, kRtx4090, kRtx5090}) {
    for (const int64_t dim : {1, 64, 100, 128, 256, 512}) {
      EXPECT_EQ(kernel_for(qwen(2, 1000, dim), chip), "sm80_chunked")
          << chip.shared_bytes << " " << dim;
    }
  }
  Args unaligned = qwen(1, 8192);
  unaligned.k.stride[1] += 1;
  EXPECT_EQ(kernel_for(unaligned, kH100), "sm80_chunked");
  Args reversed = qwen(1, 8192);
  reversed.v.stride[1] *= -1;
  EXPECT_EQ(kernel_for(reversed, kH100), "sm80_chunked");
}

TEST(Plan, LessSharedMemoryRulesHoppersKernelsOut) {
  deltarule_context context{};
  context.shared_bytes = detail::kLeastSharedBytes;
  EXPECT_EQ(kernel_for(qwen(1, 8192), limited(kH100, context)), "sm80_chunked");
}

deltarule_layer layer_for(const Args& args) {
  deltarule_layer layer{};
  layer.struct_size = sizeof(layer);
  layer.conv_weight = View<Bfloat16, 2>(nullptr, {8192, 4});
  layer.norm_gate = args.v;
  return layer;
}

TEST(Plan, TheLayerIsFusedWhereTheChipCan) {
  const auto kernel = [](Args args, const Chip& chip) {
    const deltarule_layer layer = layer_for(args);
    args.layer = &layer;
    args.flags |= DELTARULE_L2_NORM_QK;
    return kernel_for(args, chip);
  };
  EXPECT_EQ(kernel(qwen(4, 1), kH100), "cuda_layer");
  EXPECT_EQ(kernel(qwen(4, 1), kRtx5090), "cuda_layer");
  EXPECT_EQ(kernel(qwen(4, 1), kA100), "cuda_step");
  EXPECT_EQ(kernel(packed(9, 3000), kH100), "sm90_layer");
  EXPECT_EQ(kernel(packed(9, 3000), kRtx5090), "sm80_chunked");
  EXPECT_EQ(kernel(qwen(4, 3), kH100), "cuda_step");
  EXPECT_EQ(kernel(qwen(256, 1), kH100), "cuda_layer");
  Args far_apart = qwen(2, 3000);
  EXPECT_EQ(kernel(far_apart, kH100), "sm90_layer");
  far_apart.out.stride[0] = int64_t{1} << 31;
  EXPECT_EQ(kernel(far_apart, kH100), "sm90_chunked");
  far_apart.g.stride[0] = int64_t{1} << 31;
  EXPECT_EQ(kernel(far_apart, kH100), "sm90_scan");
}

TEST(Plan, ALargeDecodeAvoidsClustersOfSix) {
  const auto kernel = [](int64_t batch) {
    const View<Bfloat16, 4> keys(nullptr, {batch, 1, 16, 128});
    const View<Bfloat16, 4> values(nullptr, {batch, 1, 48, 128});
    Args args(keys, keys, values, values);
    deltarule_layer layer = layer_for(args);
    layer.conv_weight = View<Bfloat16, 2>(nullptr, {10240, 4});
    args.layer = &layer;
    return kernel_for(args, kH100);
  };
  EXPECT_EQ(kernel(8), "cuda_layer");
  EXPECT_EQ(kernel(64), "cuda_step");
}

TEST(Plan, APrefillsLayerAddsOneCopyOfQAndKToTheWorkspace) {
  constexpr int64_t kTokens = 1 << 16;
  for (const Chip& chip : {kH100, kA100}) {
    const auto added = [&](int64_t tokens) {
      Args args = qwen(4, tokens);
      const deltarule_layer layer = layer_for(args);
      detail::ForwardPlan bare;
      detail::ForwardPlan whole;
      EXPECT_TRUE(plan_forward(checked(args), chip, DELTARULE_ALGORITHM_AUTO, bare).ok());
      args.layer = &layer;
      EXPECT_TRUE(plan_forward(checked(args), chip, DELTARULE_ALGORITHM_AUTO, whole).ok());
      return whole.workspace_bytes - bare.workspace_bytes;
    };
    EXPECT_EQ(added(2 * kTokens) - added(kTokens), sizeof(Bfloat16) * 4 * kTokens * 2 * 16 * 128);
  }
}

TEST(Plan, ATreeTakesFewerWarpsWhereTheirTilesDoNotFit) {
  Args args = qwen(1, 16);
  deltarule_drafts drafts{};
  drafts.struct_size = sizeof drafts;
  drafts.parents = View<int32_t, 2>(nullptr, {1, 16});
  args.drafts = &drafts;
  args.g = args.beta = args.w = args.v;
  const detail::Problem problem = checked(args);
  EXPECT_LT(plan_heads(problem, kRtx4090).warps, plan_heads(problem, kA100).warps);
  EXPECT_EQ(kernel_for(args, kRtx4090), "cuda_drafts");
}

auto two_pass_plan(const Args& args, const Chip& chip) {
  return detail::gpu::prefill::two_pass::make_plan(checked(args), chip, chip.has_wgmma);
}

TEST(Plan, TakesSlabsAndTeamsOnlyWhileTheChipHasRoom) {
  EXPECT_TRUE(two_pass_plan(qwen(1, 512), kRtx4090).scan.slabs);
  EXPECT_FALSE(two_pass_plan(qwen(1, 512), kA100).scan.slabs);
  EXPECT_FALSE(two_pass_plan(qwen(2, 512), kRtx5090).scan.slabs);
  EXPECT_EQ(two_pass_plan(qwen(1, 512), kRtx4090).team, 2);
  EXPECT_EQ(two_pass_plan(qwen(1, 8192), kRtx4090).team, 1);
}

TEST(Plan, TakesNeitherSlabsNorTeamsIfInvariant) {
  Args args = qwen(1, 512);
  args.flags |= DELTARULE_INVARIANT;
  EXPECT_FALSE(two_pass_plan(args, kRtx4090).scan.slabs);
  EXPECT_EQ(two_pass_plan(args, kRtx4090).team, 1);
}

Args few_heads(int64_t sequences, int64_t tokens) {
  Args args = sequences > 1 ? packed(sequences, tokens) : qwen(1, tokens);
  args.q.shape[2] = args.k.shape[2] = 2;
  args.v.shape[2] = args.out.shape[2] = args.g.shape[2] = args.beta.shape[2] = 8;
  return args;
}

TEST(Plan, CutsLongSequencesOfFewHeads) {
  for (const Chip& chip : {kA100, kRtx4090, kRtx5090}) {
    EXPECT_GT(two_pass_plan(few_heads(1, 8192), chip).cuts.ways, 2);
    EXPECT_TRUE(two_pass_plan(few_heads(65, 8192), chip).cuts.may_cut());
    EXPECT_FALSE(two_pass_plan(few_heads(1, 512), chip).cuts.may_cut());
    EXPECT_FALSE(two_pass_plan(qwen(8, 8192), chip).cuts.may_cut());
  }
}

TEST(Plan, CutsNothingIfInvariantOrUnderAStateLimit) {
  Args invariant = few_heads(1, 8192);
  invariant.flags |= DELTARULE_INVARIANT;
  EXPECT_FALSE(two_pass_plan(invariant, kRtx4090).cuts.may_cut());
  Args limited = few_heads(1, 8192);
  limited.flags |= DELTARULE_HAS_STATE_LIMIT;
  limited.state_limit = 1;
  EXPECT_FALSE(two_pass_plan(limited, kRtx4090).cuts.may_cut());
}

TEST(Plan, ThePiecesWorkspaceIsBoundedByTheChip) {
  for (const int64_t sequences : {1, 7, 1000}) {
    const auto plan = two_pass_plan(few_heads(sequences, 1 << 22), kRtx5090);
    ASSERT_TRUE(plan.cuts.may_cut());
    EXPECT_LE(plan.workspace_bytes - plan.summaries,
              sizeof(float) * 3 * 128 * 128 * kRtx5090.multiprocessors);
  }
}

size_t backward_workspace(const Args& args, const Chip& chip) {
  const detail::Problem problem = checked(args);
  detail::Gradients gradients;
  gradients.out = gradients.v = problem.v;
  detail::gpu::backward::Rounds rounds;
  EXPECT_EQ(plan_rounds(problem, gradients, chip, nullptr, rounds).message, "");
  return rounds.workspace_bytes;
}

TEST(BackwardPlan, TheWorkspaceFollowsTheTokens) {
  constexpr int64_t kTokens = 100'000;
  for (const Chip& chip : {kH100, kA100, kRtx4090}) {
    const size_t one_sequence = backward_workspace(qwen(1, kTokens), chip);
    for (const int64_t sequences : {1000, 10'000, 100'000}) {
      EXPECT_LT(backward_workspace(packed(sequences, kTokens), chip), 3 * one_sequence);
      EXPECT_LT(backward_workspace(qwen(sequences, kTokens / sequences), chip), 3 * one_sequence);
    }
  }
}

auto hopper_plan(const Args& args) {
  return detail::gpu::prefill::fused_sm90::make_plan(checked(args), kH100);
}

Args few_heads(int64_t tokens) {
  const View<Bfloat16, 4> heads(nullptr, {1, tokens, 4, 128});
  return {heads, heads, heads, heads};
}

TEST(HopperPlan, TakesLongInputsWithHeadsOf128) {
  EXPECT_EQ(kernel_for(qwen(1, 8192), kH100), "sm90_chunked");
  EXPECT_EQ(kernel_for(packed(7, 3000), kH100), "sm90_chunked");
}

TEST(HopperPlan, PadsOtherHeadsUnlessShortSequencesFillTheChip) {
  EXPECT_EQ(kernel_for(qwen(1, 8192, 64), kH100), "sm90_chunked");
  EXPECT_EQ(kernel_for(qwen(1, 8192, 72), kH100), "sm90_scan");
  EXPECT_EQ(kernel_for(qwen(1, 8192, 256), kH100), "sm90_scan");
  EXPECT_EQ(kernel_for(qwen(64, 128, 64), kH100), "sm90_chunked");
  Args short_ones = qwen(64, 128, 96);
  EXPECT_EQ(kernel_for(short_ones, kH100), "sm90_scan");
  short_ones.flags |= DELTARULE_INVARIANT;
  EXPECT_EQ(kernel_for(short_ones, kH100), "sm90_chunked");
}

Args kimi(int64_t batch, int64_t tokens, int64_t keys = 128, int64_t columns = 128) {
  const View<Bfloat16, 4> rows(nullptr, {batch, tokens, 32, keys});
  const View<Bfloat16, 4> values(nullptr, {batch, tokens, 32, columns});
  Args args(rows, rows, values, values);
  args.g = View<float, 4>(nullptr, {batch, tokens, 32, keys});
  return args;
}

TEST(HopperPlan, PadsOnlyTheColumnsUnderPerChannelGates) {
  EXPECT_EQ(kernel_for(kimi(1, 8192, 128, 64), kH100), "sm90_chunked");
  EXPECT_EQ(kernel_for(kimi(64, 128, 128, 96), kH100), "sm90_chunked");
  EXPECT_EQ(kernel_for(kimi(1, 8192, 64, 128), kH100), "sm90_scan");
}

TEST(HopperPlan, KeepsTheClustersOfALongKdaCallInTheirTpcs) {
  EXPECT_FALSE(hopper_plan(kimi(1, 8192)).overlaps_prior);
  EXPECT_FALSE(hopper_plan(kimi(8, 1024)).overlaps_prior);
  EXPECT_TRUE(hopper_plan(kimi(1, 256)).overlaps_prior);
  EXPECT_TRUE(hopper_plan(qwen(1, 8192)).overlaps_prior);
}

TEST(HopperPlan, TakesStreamKOnlyIfTheLastWaveWouldBeFarFromFull) {
  EXPECT_TRUE(hopper_plan(qwen(5, 4096)).scheduled);
  EXPECT_FALSE(hopper_plan(qwen(4, 4096)).scheduled);
}

TEST(HopperPlan, SplitsTheValuesOnlyWhileThatFillsTheChip) {
  EXPECT_FALSE(hopper_plan(qwen(2, 512)).launches(2));
  EXPECT_FALSE(hopper_plan(qwen(4, 512)).launches(1));
}

TEST(HopperPlan, GivesANarrowHeadOneBlockInAFullBatch) {
  EXPECT_FALSE(hopper_plan(qwen(8, 1024, 64)).launches(1));
  EXPECT_FALSE(hopper_plan(qwen(2, 1024, 64)).launches(2));
}

TEST(HopperPlan, SharesASequenceOnlyWhileBlocksAreIdle) {
  EXPECT_GT(hopper_plan(qwen(1, 8192)).lead_share, 0.5F);
  EXPECT_EQ(hopper_plan(qwen(2, 8192)).lead_share, 0.0F);
  EXPECT_GT(hopper_plan(qwen(1, 32768)).lead_share, 0.5F);
  EXPECT_TRUE(hopper_plan(qwen(1, 327680)).has_windows);
}

TEST(HopperPlan, KeepsToTheContextsMultiprocessors) {
  deltarule_context context{};
  context.multiprocessors = 67;
  const auto plan =
      detail::gpu::prefill::fused_sm90::make_plan(checked(qwen(1, 8192)), limited(kH100, context));
  EXPECT_EQ(plan.model.blocks, 66);
  EXPECT_EQ(plan.lead_share, 0.0F);
  context.multiprocessors = int64_t{1} << 40;
  EXPECT_EQ(limited(kH100, context).multiprocessors, kH100.multiprocessors);
}

TEST(HopperPlan, SplitsALongSequenceOfFewHeadsUnlessInvariant) {
  EXPECT_FALSE(hopper_plan(few_heads(256)).may_split());
  Args args = few_heads(32768);
  EXPECT_TRUE(hopper_plan(args).may_split());
  args.flags |= DELTARULE_INVARIANT;
  EXPECT_FALSE(hopper_plan(args).may_split());
}

TEST(HopperPlan, WorkspaceStopsGrowingOnceTheChipIsFull) {
  EXPECT_EQ(hopper_plan(qwen(8, 4096)).workspace_bytes, 0U);
  EXPECT_EQ(hopper_plan(few_heads(1 << 20)).workspace_bytes,
            hopper_plan(few_heads(1 << 24)).workspace_bytes);
}

}  // namespace
}  // namespace deltarule::test
