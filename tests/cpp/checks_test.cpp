// Each refusal names its argument, says what was expected and what came, and writes nothing.
#include <array>
#include <functional>

#include "support.hpp"

namespace deltarule::test {
namespace {

// Only its address matters: a refused call reads no element.
std::array<int64_t, 4096> spare;

deltarule_tensor spare_tensor(int32_t dtype, const std::vector<int64_t>& shape, size_t at = 0) {
  deltarule_tensor tensor{&spare.at(at), dtype, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    tensor.shape[axis] = shape[axis];
    tensor.stride[axis] = stride;
  }
  return tensor;
}

deltarule_tensor floats(const std::vector<int64_t>& shape) {
  return spare_tensor(DELTARULE_F32, shape);
}
deltarule_tensor indices(const std::vector<int64_t>& shape) {
  return spare_tensor(DELTARULE_I32, shape, 4000);
}

void set_axis(Args& args, int axis, int64_t size) {
  for (deltarule_tensor* tensor : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
    tensor->shape[axis] = size;
  }
}

struct Refusal {
  const char* message;
  void (*spoil)(Args&);
};

// The call is B=2, T=3, H=2, HV=4, K=8, V=6.
void expect_refusals(deltarule_status status, std::initializer_list<Refusal> refusals) {
  for (const Refusal& refusal : refusals) {
    SCOPED_TRACE(refusal.message);
    Call call;
    const Call untouched;
    refusal.spoil(call.args);
    EXPECT_EQ(deltarule_forward(&call.args, nullptr), status);
    EXPECT_STREQ(deltarule_last_error(), refusal.message);
    EXPECT_TRUE(same_bits(call.out.read(), untouched.out.read()));
    EXPECT_TRUE(same_bits(call.initial_state.read(), untouched.initial_state.read()));
    EXPECT_TRUE(same_bits(call.final_state.read(), untouched.final_state.read()));
  }
}

TEST(Checks, Types) {
  expect_refusals(
      DELTARULE_INVALID_TYPE,
      {{"q: expected type f32 or bf16 or f16, got f64", [](Args& a) { a.q.dtype = DELTARULE_F64; }},
       {"k: expected type f32, got bf16", [](Args& a) { a.k.dtype = DELTARULE_BF16; }},
       {"v: expected type f32, got type code -7", [](Args& a) { a.v.dtype = -7; }},
       {"out: expected type f32, got type code 99", [](Args& a) { a.out.dtype = 99; }},
       {"g: expected type f32, got f16", [](Args& a) { a.g.dtype = DELTARULE_F16; }},
       {"final_state: expected type f32 or bf16 or f16, got i32",
        [](Args& a) { a.final_state.dtype = DELTARULE_I32; }},
       {"read_slots: expected type i32 or i64, got f32",
        [](Args& a) { a.read_slots = floats({2}); }},
       {"faults: expected type i32, got f32", [](Args& a) { a.faults = floats({1}); }}});
}

TEST(Checks, Shapes) {
  expect_refusals(
      DELTARULE_INVALID_VALUE,
      {{"q: expected a tensor, got none", [](Args& a) { a.q = {}; }},
       {"q: expected shape [B, T, H, K], got [2, 3, 2]", [](Args& a) { a.q.rank = 3; }},
       {"q: expected shape [B, T, H, K], got rank 77", [](Args& a) { a.q.rank = 77; }},
       {"q: expected shape [B, T, H, K], got [2, -1, 2, 8]", [](Args& a) { a.q.shape[1] = -1; }},
       {"k: expected shape [B=2, T=3, H=2, K=8], got [2, 3, 2, 7]",
        [](Args& a) { a.k.shape[3] = 7; }},
       {"v: expected a multiple of q's 2 heads, got 3", [](Args& a) { a.v.shape[2] = 3; }},
       {"v: expected a multiple of q's 0 heads, got 4",
        [](Args& a) { a.q.shape[2] = a.k.shape[2] = 0; }},
       {"g: expected H=2 or HV=4 heads, got 1", [](Args& a) { a.g.shape[2] = 1; }},
       {"g: expected shape [B=2, T=3, H or HV, K=8], got [2, 3, 4, 6]", [](Args& a) { a.g = a.v; }},
       {"out: expected shape [B=2, T=3, HV=4, V=6], got [2, 2, 4, 6]",
        [](Args& a) { a.out.shape[1] = 2; }},
       {"initial_state: expected shape [N=2, HV=4, V=6, K=8], got [2, 4, 8, 6]",
        [](Args& a) { a.state_layout = DELTARULE_STATE_VK; }},
       {"final_state: expected shape [N=2, HV=4, K=8, V=6], got [1, 4, 8, 6]",
        [](Args& a) { a.final_state.shape[0] = 1; }},
       {"write_slots: expected shape [N=2], got [3]",
        [](Args& a) { a.write_slots = indices({3}); }},
       {"cu_seqlens: expected at least one entry, got none",
        [](Args& a) { a.cu_seqlens = indices({0}); }},
       {"q: expected B=1 with cu_seqlens, got 2", [](Args& a) { a.cu_seqlens = indices({3}); }},
       {"token_states: expected D of at least T=3, got 2", [](Args& a) {
          a.token_states = floats({2, 2, 4, 8, 6});
        }}});
}

TEST(Checks, LimitsAndOverflow) {
  expect_refusals(
      DELTARULE_INVALID_VALUE,
      {{"q: expected K from 1 to 512, got 513", [](Args& a) { a.q.shape[3] = a.k.shape[3] = 513; }},
       {"v: expected V from 1 to 512, got 0", [](Args& a) { a.v.shape[3] = 0; }},
       {"q: expected B x T below 2^31, got 2 x 1073741824",
        [](Args& a) { set_axis(a, 1, int64_t{1} << 30); }},
       {"v: expected B x HV below 2^31, got 536870912 x 4",
        [](Args& a) { set_axis(a, 0, int64_t{1} << 29); }},
       {"k: expected a span of at most 2^48 bytes, got shape [2, 3, 2, 8] with strides "
        "[48, -9223372036854775808, 8, 1]",
        [](Args& a) { a.k.stride[1] = INT64_MIN; }}});
}

TEST(Checks, Memory) {
  expect_refusals(
      DELTARULE_INVALID_VALUE,
      {{"v: expected a pointer to its elements, got null", [](Args& a) { a.v.data = nullptr; }},
       {"q: expected a pointer aligned to 4 bytes, got one that is off by 2",
        [](Args& a) { a.q.data = static_cast<char*>(a.q.data) + 2; }},
       {"k: expected a contiguous last axis, got strides [48, 16, 8, 2]",
        [](Args& a) { a.k.stride[3] = 2; }},
       {"out: expected memory apart from v, got an overlap", [](Args& a) { a.out = a.v; }},
       {"out: expected strides that give each element its own memory, got broadcast or "
        "overlapping strides",
        [](Args& a) { a.out.stride[0] = 0; }},
       {"final_state: expected exactly the view of, or memory apart from initial_state, got an "
        "overlap",
        [](Args& a) { a.final_state.data = static_cast<float*>(a.initial_state.data) + 6; }},
       {"final_state: expected exactly the view of, or memory apart from initial_state, got an "
        "overlap",
        [](Args& a) {
          a.final_state = a.initial_state;
          a.final_state.dtype = DELTARULE_BF16;
        }}});
}

TEST(Checks, Options) {
  expect_refusals(
      DELTARULE_INVALID_VALUE,
      {{"flags: expected deltarule_flag bits, got 4096", [](Args& a) { a.flags = 4096; }},
       {"algorithm: expected a value from 0 to 3, got 4", [](Args& a) { a.algorithm = 4; }},
       {"head_mapping: expected a value from 0 to 1, got -1", [](Args& a) { a.head_mapping = -1; }},
       {"scale: expected a finite number, got inf", [](Args& a) { a.set_scale(INFINITY); }},
       {"gate_cap: expected a finite number, got nan", [](Args& a) { a.set_gate_cap(NAN); }},
       {"state_limit: expected a finite positive number, got 0",
        [](Args& a) { a.set_state_limit(0); }},
       {"gate_lower_bound: expected a finite negative number, got 0",
        [](Args& a) { a.gate_activation = DELTARULE_GATE_BOUNDED; }}});
}

TEST(Checks, NothingIsIgnored) {
  expect_refusals(
      DELTARULE_INVALID_VALUE,
      {{"w: expected it only with a per-channel beta, got it without", [](Args& a) { a.w = a.v; }},
       {"w: expected a write gate beside the per-channel beta, got none",
        [](Args& a) { a.beta = a.k; }},
       {"a_log: expected it only with a gate_activation, got it without",
        [](Args& a) { a.a_log = floats({4}); }},
       {"beta_activation: expected it only with beta, got it without",
        [](Args& a) {
          a.beta = {};
          a.beta_activation = DELTARULE_BETA_SIGMOID;
        }},
       {"scale: expected it only with DELTARULE_HAS_SCALE, got it without",
        [](Args& a) { a.scale = 2; }},
       {"gate_cap: expected it only with DELTARULE_HAS_GATE_CAP, got it without",
        [](Args& a) { a.gate_cap = 2; }},
       {"state_limit: expected it only with DELTARULE_HAS_STATE_LIMIT, got it without",
        [](Args& a) { a.state_limit = 2; }},
       {"padding_slot: expected it only with DELTARULE_HAS_PADDING_SLOT, got it without",
        [](Args& a) { a.padding_slot = 2; }},
       {"gate_lower_bound: expected it only with the bounded gate_activation, got it without",
        [](Args& a) { a.gate_lower_bound = -2; }},
       {"token_slots: expected it only with token_states, got it without",
        [](Args& a) { a.token_slots = indices({2}); }},
       {"checkpoint_positions: expected a tensor, got none",
        [](Args& a) { a.checkpoints = a.final_state; }}});
}

TEST(Checks, Context) {
  const Call call;
  const auto refusal = [&](const std::function<void(deltarule_context&)>& spoil) -> std::string {
    deltarule_context context = cpu_context();
    spoil(context);
    EXPECT_EQ(deltarule_forward(&call.args, &context), DELTARULE_INVALID_VALUE);
    return deltarule_last_error();
  };
  EXPECT_EQ(refusal([](auto& c) { c.device = 2; }),
            "context.device: expected a value from 0 to 1, got 2");
  EXPECT_EQ(refusal([](auto& c) { c.isa = DELTARULE_ISA_SM90; }),
            "context.isa: expected a deltarule_isa of that device, got 90");
  EXPECT_EQ(refusal([](auto& c) { c.threads = -1; }),
            "context.threads: expected 0 or more, got -1");
  EXPECT_EQ(refusal([](auto& c) { c.multiprocessors = 1; }),
            "context.multiprocessors: expected 0, or at least 2, got 1");
  EXPECT_EQ(refusal([](auto& c) { c.stream = &spare; }),
            "context.stream: expected it only with device DELTARULE_CUDA, got it without");
  EXPECT_EQ(refusal([](auto& c) { c.pool = &spare; }),
            "context.pool: expected it only with parallel_for, got it without");
}

TEST(Checks, AMissingGpuIsRefused) {
  const Call call;
  const deltarule_context context = cuda_context(1000, nullptr);
  EXPECT_NE(deltarule_forward(&call.args, &context), DELTARULE_OK);
  EXPECT_TRUE(std::string(deltarule_last_error()).starts_with("context.device"));
  EXPECT_EQ(deltarule_supports(DELTARULE_CUDA, 1000, DELTARULE_ISA_BEST), 0);
}

TEST(Checks, EmptyTensorsNeedNoPointer) {
  for (const Sizes& sizes : {Sizes{.batch = 0}, Sizes{.qk_heads = 0, .value_heads = 0}}) {
    Call call(sizes);
    call.args.q.data = call.args.out.data = call.args.final_state.data = nullptr;
    EXPECT_EQ(deltarule_forward(&call.args, nullptr), DELTARULE_OK) << deltarule_last_error();
  }
}

TEST(Checks, AxesOfOneElementMayHaveAnyStride) {
  const Sizes sizes{.batch = 1, .tokens = 1, .value_dim = 1};
  Call plain(sizes);
  Call odd(sizes);
  odd.args.q.stride[0] = INT64_MAX;
  odd.args.out.stride[1] = INT64_MIN;
  odd.args.v.stride[3] = odd.args.final_state.stride[3] = 0;
  forward(plain.args);
  forward(odd.args);
  EXPECT_TRUE(same_bits(odd.out.read(), plain.out.read()));
}

TEST(Checks, ACallCanBePlannedBeforeItsTensorsExist) {
  Call call;
  call.args.v.data = call.args.out.data = nullptr;
  EXPECT_NE(plan_forward(call.args).algorithm, DELTARULE_ALGORITHM_AUTO);
}

TEST(Checks, TheTypedHeaderThrows) {
  Call call;
  call.args.k.dtype = DELTARULE_F16;
  try {
    forward(call.args);
    FAIL() << "the call was accepted";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), DELTARULE_INVALID_TYPE);
    EXPECT_STREQ(error.what(), "k: expected type f32, got f16");
  }
}

}  // namespace
}  // namespace deltarule::test
