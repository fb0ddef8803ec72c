// Pins the released ABI. A failure here breaks programs that are already built: only append.
#include <cstddef>
#include <cstring>

#include "deltarule/backward.h"
#include "deltarule/serving.h"
#include "support.hpp"

namespace deltarule::test {
namespace {

#define EXPECT_FIELD(type, field, offset, bytes) \
  EXPECT_EQ(offsetof(type, field), offset);      \
  EXPECT_EQ(sizeof(decltype(type::field)), bytes)

TEST(Abi, TensorLayout) {
  EXPECT_EQ(sizeof(deltarule_tensor), 96);
  EXPECT_FIELD(deltarule_tensor, data, 0, 8);
  EXPECT_FIELD(deltarule_tensor, dtype, 8, 4);
  EXPECT_FIELD(deltarule_tensor, rank, 12, 4);
  EXPECT_FIELD(deltarule_tensor, shape, 16, 40);
  EXPECT_FIELD(deltarule_tensor, stride, 56, 40);
}

TEST(Abi, ArgsLayout) {
  EXPECT_EQ(sizeof(deltarule_args), 2184);
  EXPECT_FIELD(deltarule_args, rounding_seed, 2088, 96);
  EXPECT_FIELD(deltarule_args, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_args, flags, 4, 4);
  EXPECT_FIELD(deltarule_args, q, 8, 96);
  EXPECT_FIELD(deltarule_args, k, 104, 96);
  EXPECT_FIELD(deltarule_args, v, 200, 96);
  EXPECT_FIELD(deltarule_args, g, 296, 96);
  EXPECT_FIELD(deltarule_args, beta, 392, 96);
  EXPECT_FIELD(deltarule_args, w, 488, 96);
  EXPECT_FIELD(deltarule_args, out, 584, 96);
  EXPECT_FIELD(deltarule_args, cu_seqlens, 680, 96);
  EXPECT_FIELD(deltarule_args, initial_state, 776, 96);
  EXPECT_FIELD(deltarule_args, final_state, 872, 96);
  EXPECT_FIELD(deltarule_args, read_slots, 968, 96);
  EXPECT_FIELD(deltarule_args, write_slots, 1064, 96);
  EXPECT_FIELD(deltarule_args, has_initial_state, 1160, 96);
  EXPECT_FIELD(deltarule_args, token_states, 1256, 96);
  EXPECT_FIELD(deltarule_args, token_slots, 1352, 96);
  EXPECT_FIELD(deltarule_args, checkpoints, 1448, 96);
  EXPECT_FIELD(deltarule_args, checkpoint_positions, 1544, 96);
  EXPECT_FIELD(deltarule_gradients, saved, 1640, 96);
  EXPECT_FIELD(deltarule_args, checkpoint_slots, 1640, 96);
  EXPECT_FIELD(deltarule_args, a_log, 1736, 96);
  EXPECT_FIELD(deltarule_args, dt_bias, 1832, 96);
  EXPECT_FIELD(deltarule_args, faults, 1928, 96);
  EXPECT_FIELD(deltarule_args, head_mapping, 2024, 4);
  EXPECT_FIELD(deltarule_args, state_layout, 2028, 4);
  EXPECT_FIELD(deltarule_args, gate_activation, 2032, 4);
  EXPECT_FIELD(deltarule_args, beta_activation, 2036, 4);
  EXPECT_FIELD(deltarule_args, algorithm, 2040, 4);
  EXPECT_FIELD(deltarule_args, gate_lower_bound, 2044, 4);
  EXPECT_FIELD(deltarule_args, gate_cap, 2048, 4);
  EXPECT_FIELD(deltarule_args, state_limit, 2052, 4);
  EXPECT_FIELD(deltarule_args, scale, 2056, 8);
  EXPECT_FIELD(deltarule_args, padding_slot, 2064, 8);
  EXPECT_FIELD(deltarule_args, drafts, 2072, 8);
  EXPECT_FIELD(deltarule_args, layer, 2080, 8);
}

TEST(Abi, GradientsLayout) {
  EXPECT_EQ(sizeof(deltarule_gradients), 1736);
  EXPECT_FIELD(deltarule_gradients, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_gradients, out, 8, 96);
  EXPECT_FIELD(deltarule_gradients, final_state, 104, 96);
  EXPECT_FIELD(deltarule_gradients, q, 200, 96);
  EXPECT_FIELD(deltarule_gradients, k, 296, 96);
  EXPECT_FIELD(deltarule_gradients, v, 392, 96);
  EXPECT_FIELD(deltarule_gradients, g, 488, 96);
  EXPECT_FIELD(deltarule_gradients, beta, 584, 96);
  EXPECT_FIELD(deltarule_gradients, w, 680, 96);
  EXPECT_FIELD(deltarule_gradients, a_log, 776, 96);
  EXPECT_FIELD(deltarule_gradients, dt_bias, 872, 96);
  EXPECT_FIELD(deltarule_gradients, initial_state, 968, 96);
  EXPECT_FIELD(deltarule_gradients, conv_weight, 1064, 96);
  EXPECT_FIELD(deltarule_gradients, conv_bias, 1160, 96);
  EXPECT_FIELD(deltarule_gradients, conv_state, 1256, 96);
  EXPECT_FIELD(deltarule_gradients, norm_gate, 1352, 96);
  EXPECT_FIELD(deltarule_gradients, norm_weight, 1448, 96);
  EXPECT_FIELD(deltarule_gradients, final_conv_state, 1544, 96);
}

TEST(Abi, ContextAndPlanLayouts) {
  EXPECT_EQ(sizeof(deltarule_context), 80);
  EXPECT_FIELD(deltarule_context, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_context, device, 4, 4);
  EXPECT_FIELD(deltarule_context, device_index, 8, 4);
  EXPECT_FIELD(deltarule_context, isa, 12, 4);
  EXPECT_FIELD(deltarule_context, stream, 16, 8);
  EXPECT_FIELD(deltarule_context, workspace, 24, 8);
  EXPECT_FIELD(deltarule_context, workspace_bytes, 32, 8);
  EXPECT_FIELD(deltarule_context, parallel_for, 40, 8);
  EXPECT_FIELD(deltarule_context, pool, 48, 8);
  EXPECT_FIELD(deltarule_context, threads, 56, 4);
  EXPECT_FIELD(deltarule_context, shared_bytes, 60, 4);
  EXPECT_FIELD(deltarule_context, trace, 64, 8);
  EXPECT_FIELD(deltarule_context, multiprocessors, 72, 8);
  EXPECT_EQ(sizeof(deltarule_plan), 24);
  EXPECT_FIELD(deltarule_plan, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_plan, algorithm, 4, 4);
  EXPECT_FIELD(deltarule_plan, workspace_bytes, 8, 8);
  EXPECT_FIELD(deltarule_plan, kernel, 16, 8);
}

TEST(Abi, ServingLayouts) {
  EXPECT_EQ(sizeof(deltarule_drafts), 392);
  EXPECT_FIELD(deltarule_drafts, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_drafts, log_mode, 4, 4);
  EXPECT_FIELD(deltarule_drafts, parents, 8, 96);
  EXPECT_FIELD(deltarule_drafts, accepted, 104, 96);
  EXPECT_FIELD(deltarule_drafts, log, 200, 96);
  EXPECT_FIELD(deltarule_drafts, log_pool, 296, 96);
  EXPECT_EQ(sizeof(deltarule_layer), 688);
  EXPECT_FIELD(deltarule_layer, conv_token_states, 496, 96);
  EXPECT_FIELD(deltarule_layer, conv_checkpoints, 592, 96);
  EXPECT_FIELD(deltarule_layer, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_layer, norm_activation, 4, 4);
  EXPECT_FIELD(deltarule_layer, conv_weight, 8, 96);
  EXPECT_FIELD(deltarule_layer, conv_bias, 104, 96);
  EXPECT_FIELD(deltarule_layer, conv_state, 200, 96);
  EXPECT_FIELD(deltarule_layer, norm_gate, 296, 96);
  EXPECT_FIELD(deltarule_layer, norm_weight, 392, 96);
  EXPECT_FIELD(deltarule_layer, norm_epsilon, 488, 8);
  EXPECT_EQ(sizeof(deltarule_flush_args), 792);
  EXPECT_FIELD(deltarule_flush_args, struct_size, 0, 4);
  EXPECT_FIELD(deltarule_flush_args, flags, 4, 4);
  EXPECT_FIELD(deltarule_flush_args, state, 8, 96);
  EXPECT_FIELD(deltarule_flush_args, log, 104, 96);
  EXPECT_FIELD(deltarule_flush_args, slots, 200, 96);
  EXPECT_FIELD(deltarule_flush_args, accepted, 296, 96);
  EXPECT_FIELD(deltarule_flush_args, faults, 392, 96);
  EXPECT_FIELD(deltarule_flush_args, padding_slot, 488, 8);
  EXPECT_FIELD(deltarule_flush_args, state_layout, 496, 4);
  EXPECT_FIELD(deltarule_flush_args, reserved, 500, 4);
  EXPECT_FIELD(deltarule_flush_args, conv_weight, 504, 96);
  EXPECT_FIELD(deltarule_flush_args, conv_state, 600, 96);
  EXPECT_FIELD(deltarule_flush_args, rounding_seed, 696, 96);
}

// The enumerators count up from `first`.
void expect_numbered(int first, std::initializer_list<int> enumerators) {
  for (const int enumerator : enumerators) {
    EXPECT_EQ(enumerator, first++);
  }
}

void expect_bits(std::initializer_list<int> enumerators) {
  int bit = 0;
  for (const int enumerator : enumerators) {
    EXPECT_EQ(enumerator, 1 << bit++);
  }
}

TEST(Abi, Enumerators) {
  expect_numbered(
      0, {DELTARULE_OK, DELTARULE_INVALID_VALUE, DELTARULE_INVALID_TYPE, DELTARULE_UNSUPPORTED,
          DELTARULE_OUT_OF_MEMORY, DELTARULE_DEVICE_ERROR, DELTARULE_EARLIER_FAULT});
  expect_numbered(1, {DELTARULE_F32, DELTARULE_BF16, DELTARULE_F16, DELTARULE_F64, DELTARULE_I32,
                      DELTARULE_I64, DELTARULE_U8});
  expect_numbered(0, {DELTARULE_HEADS_GROUPED, DELTARULE_HEADS_TILED});
  expect_numbered(0, {DELTARULE_STATE_KV, DELTARULE_STATE_VK});
  expect_numbered(0, {DELTARULE_GATE_LOG_DECAY, DELTARULE_GATE_SOFTPLUS, DELTARULE_GATE_BOUNDED});
  expect_numbered(0,
                  {DELTARULE_BETA_IDENTITY, DELTARULE_BETA_SIGMOID, DELTARULE_BETA_DOUBLE_SIGMOID});
  expect_numbered(0, {DELTARULE_ALGORITHM_AUTO, DELTARULE_ALGORITHM_RECURRENT,
                      DELTARULE_ALGORITHM_CHUNKED, DELTARULE_ALGORITHM_REFERENCE});
  expect_numbered(0, {DELTARULE_CPU, DELTARULE_CUDA});
  expect_numbered(
      0, {DELTARULE_ISA_BEST, DELTARULE_ISA_BASELINE, DELTARULE_ISA_AVX2, DELTARULE_ISA_AVX512});
  expect_numbered(0, {DELTARULE_LOG_VERIFY, DELTARULE_LOG_DECODE, DELTARULE_LOG_FLUSH});
  expect_numbered(0, {DELTARULE_NORM_SILU, DELTARULE_NORM_SIGMOID});
  expect_numbered(80, {DELTARULE_ISA_SM80});
  expect_numbered(90, {DELTARULE_ISA_SM90});
  expect_bits({DELTARULE_L2_NORM_QK, DELTARULE_HAS_SCALE, DELTARULE_HAS_PADDING_SLOT,
               DELTARULE_HAS_GATE_CAP, DELTARULE_HAS_STATE_LIMIT, DELTARULE_INVARIANT,
               DELTARULE_KNOWN_POINTERS});
  expect_bits({DELTARULE_FAULT_CU_SEQLENS, DELTARULE_FAULT_SLOT, DELTARULE_FAULT_ACCEPTED,
               DELTARULE_FAULT_CHECKPOINT, DELTARULE_FAULT_DRAFTS});
}

// A struct as an earlier header would have it: `bytes` long, and followed by other data.
template <typename Struct>
Struct shortened(Struct whole, uint32_t bytes) {
  std::memset(reinterpret_cast<char*>(&whole) + bytes, 0xAB, sizeof(Struct) - bytes);
  whole.struct_size = bytes;
  return whole;
}

TEST(Abi, ShorterStructsGetTheDefaults) {
  const Call current;
  forward(current.args);

  const Call earlier;
  const auto args = shortened<deltarule_args>(earlier.args, offsetof(deltarule_args, read_slots));
  const auto context = shortened(cpu_context(), offsetof(deltarule_context, stream));
  forward(args, context);
  EXPECT_TRUE(same_bits(earlier.out.read(), current.out.read()));
  EXPECT_TRUE(same_bits(earlier.final_state.read(), current.final_state.read()));

  const auto blank = shortened(deltarule_plan{}, offsetof(deltarule_plan, kernel));
  deltarule_plan plan = blank;
  check(deltarule_plan_forward(&args, &context, &plan));
  EXPECT_EQ(plan.algorithm, plan_forward(current.args).algorithm);
  EXPECT_EQ(plan.struct_size, blank.struct_size);
  EXPECT_EQ(static_cast<const void*>(plan.kernel), blank.kernel);
}

TEST(Abi, ImpossibleSizesAreRefused) {
  Call call;
  constexpr uint32_t kSize = sizeof(deltarule_args);
  for (const uint32_t bytes : {0U, 8U, kSize - 4, kSize + 8, 0xFFFFFFF8U}) {
    call.args.struct_size = bytes;
    EXPECT_EQ(deltarule_forward(&call.args, nullptr), DELTARULE_INVALID_VALUE);
    EXPECT_TRUE(std::string(deltarule_last_error()).starts_with("args.struct_size: expected"));
  }
}

TEST(Abi, NullStructsAreRefused) {
  EXPECT_EQ(deltarule_forward(nullptr, nullptr), DELTARULE_INVALID_VALUE);
  EXPECT_STREQ(deltarule_last_error(), "args: expected a pointer to a struct, got null");
  const Call call;
  EXPECT_EQ(deltarule_plan_forward(&call.args, nullptr, nullptr), DELTARULE_INVALID_VALUE);
  EXPECT_STREQ(deltarule_last_error(), "plan: expected a pointer to a struct, got null");
}

TEST(Abi, AnAdapterSetsTheLastError) {
  deltarule_set_last_error("heads: too many");
  deltarule_set_last_error(deltarule_last_error() + 7);
  EXPECT_STREQ(deltarule_last_error(), "too many");
  deltarule_set_last_error(std::string(10000, 'x').c_str());
  EXPECT_EQ(deltarule_last_error(), std::string(511, 'x'));
  deltarule_set_last_error(nullptr);
  EXPECT_STREQ(deltarule_last_error(), "");
}

TEST(Abi, VersionMatchesTheHeader) {
  EXPECT_EQ(deltarule_version(), std::to_string(DELTARULE_VERSION_MAJOR) + "." +
                                     std::to_string(DELTARULE_VERSION_MINOR) + "." +
                                     std::to_string(DELTARULE_VERSION_PATCH));
}

}  // namespace
}  // namespace deltarule::test
