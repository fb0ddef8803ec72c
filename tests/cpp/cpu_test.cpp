// The CPU kernels on every instruction set. tests/cpu/neon.sh runs these where Python cannot go.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <deque>
#include <limits>
#include <random>

#include "core/elements.hpp"
#include "core/views.hpp"
#include "support.hpp"

namespace deltarule::test {
namespace {

using detail::element_bytes;

// Dense tensors of any type, each allocated to its exact size so that a sanitizer sees overruns.
class Tensors {
 public:
  deltarule_tensor add(int32_t dtype, const std::vector<int64_t>& shape) {
    deltarule_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
    int64_t count = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape[axis];
      tensor.stride[axis] = count;
      count *= shape[axis];
    }
    tensor.data = storage_.emplace_back(count * element_bytes(dtype), uint8_t{0xFF}).data();
    return tensor;
  }

  deltarule_tensor add(int32_t dtype, const std::vector<int64_t>& shape, const Floats& values) {
    const deltarule_tensor tensor = add(dtype, shape);
    for (size_t index = 0; index < values.size(); ++index) {
      detail::store_double(tensor.data, dtype, static_cast<int64_t>(index), values[index]);
    }
    return tensor;
  }

 private:
  std::deque<std::vector<uint8_t>> storage_;
};

std::vector<int64_t> shape_of(const deltarule_tensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.rank};
}

Floats values_of(const deltarule_tensor& tensor) {
  Floats values(tensor.dtype == 0 ? 0 : tensor.shape[0] * tensor.stride[0]);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = static_cast<float>(
        detail::load_double(tensor.data, tensor.dtype, static_cast<int64_t>(index)));
  }
  return values;
}

// One sequence, with its sizes, types, variant and options drawn from the seed.
class RandomCall {
 public:
  explicit RandomCall(uint32_t seed, int64_t tokens = 0) : random_(seed) {
    const int32_t dtype = pick({DELTARULE_F32, DELTARULE_BF16, DELTARULE_F16});
    const int64_t keys = pick({1, 5, 16, 48, 128, 130, 512});
    const int64_t values = keys == 512 ? pick({3, 48}) : pick({1, 7, 32, 100, 128, 272});
    const int64_t length = tokens > 0 ? tokens : pick({1, 1, 3, 8, 17, 43});
    const float unit = std::sqrt(2.5F / static_cast<float>(keys));
    args.struct_size = sizeof args;
    args.q = input(dtype, {1, length, 1, keys}, -unit, unit);
    args.k = input(dtype, {1, length, 1, keys}, -unit, unit);
    args.v = input(dtype, {1, length, heads_, values}, -1, 1);
    args.out = tensors_.add(dtype, shape_of(args.v));
    add_gates(pick({dtype, int32_t{DELTARULE_F32}}), length, keys, values);
    args.state_layout = pick({DELTARULE_STATE_KV, DELTARULE_STATE_VK});
    const bool rows_are_keys = args.state_layout == DELTARULE_STATE_KV;
    const std::vector<int64_t> state{1, heads_, rows_are_keys ? keys : values,
                                     rows_are_keys ? values : keys};
    const int32_t state_type =
        tokens > 0 ? DELTARULE_F32 : pick({DELTARULE_F32, DELTARULE_F32, DELTARULE_BF16});
    args.initial_state = input(state_type, state, -1, 1);
    args.final_state = tensors_.add(state_type, state);
    args.flags = pick({0, 1}) * DELTARULE_L2_NORM_QK;
    if (pick({0, 0, 1}) == 1) {
      args.flags |= DELTARULE_HAS_STATE_LIMIT;
      args.state_limit = pick({0.5F, 4.0F, 1e6F});
    }
  }

  // The same call in fp32, on the float64 recurrence.
  deltarule_args run_reference() {
    deltarule_args wide = args;
    for (deltarule_tensor* tensor :
         {&wide.q, &wide.k, &wide.v, &wide.g, &wide.beta, &wide.w, &wide.out, &wide.final_state}) {
      if (tensor->dtype != 0) {
        *tensor = tensors_.add(DELTARULE_F32, shape_of(*tensor), values_of(*tensor));
      }
    }
    wide.algorithm = DELTARULE_ALGORITHM_REFERENCE;
    forward(wide, cpu_context(1));
    return wide;
  }

  void poison_results() {
    args.out = tensors_.add(args.out.dtype, shape_of(args.out));
    args.final_state = tensors_.add(args.final_state.dtype, shape_of(args.final_state));
  }

  Floats run(const deltarule_context& context) {
    poison_results();
    forward(args, context);
    return results();
  }

  // The output, then the final state.
  [[nodiscard]] Floats results() const {
    Floats all = values_of(args.out);
    const Floats state = values_of(args.final_state);
    all.insert(all.end(), state.begin(), state.end());
    return all;
  }

  deltarule_args args{};

 private:
  template <typename Option>
  Option pick(std::initializer_list<Option> options) {
    return options.begin()[random_() % options.size()];
  }

  deltarule_tensor input(int32_t dtype, const std::vector<int64_t>& shape, float low, float high) {
    int64_t count = 1;
    for (const int64_t size : shape) {
      count *= size;
    }
    return tensors_.add(dtype, shape, uniform(random_(), count, low, high));
  }

  void add_gates(int32_t dtype, int64_t length, int64_t keys, int64_t values) {
    const std::vector<int64_t> scalar{1, length, heads_};
    const std::vector<int64_t> per_key{1, length, heads_, keys};
    const int variant = pick({0, 1, 1, 2, 3});  // DeltaNet, GDN, KDA, GDN-2
    args.beta = input(dtype, variant == 3 ? per_key : scalar, 0, 1);
    args.beta_activation = pick({DELTARULE_BETA_IDENTITY, DELTARULE_BETA_SIGMOID});
    if (variant == 3) {
      args.w = input(dtype, {1, length, heads_, values}, 0, 1);
    }
    if (variant > 0) {
      args.g = input(dtype, variant == 1 ? scalar : per_key, pick({-0.2F, -40.0F}),
                     pick({0.0F, 0.0F, 0.01F}));
      args.gate_activation = pick({DELTARULE_GATE_LOG_DECAY, DELTARULE_GATE_SOFTPLUS});
    }
  }

  std::mt19937 random_;
  int64_t heads_ = pick({1, 2, 2, 5});  // five make a whole group of heads and a part of one
  Tensors tensors_;
};

double bound_for(const deltarule_tensor& result, int32_t input_type) {
  if (result.dtype == DELTARULE_BF16 || input_type == DELTARULE_BF16) {
    return 5e-3;
  }
  return result.dtype == DELTARULE_F16 ? 1.5e-3 : kOrdinaryBound;
}

class Cpu : public testing::TestWithParam<deltarule_isa> {
 protected:
  void SetUp() override {
    if (deltarule_supports(DELTARULE_CPU, 0, GetParam()) == 0) {
      GTEST_SKIP() << "this CPU lacks the instruction set";
    }
  }

  static deltarule_context context(int32_t threads = 1) {
    deltarule_context result = cpu_context(threads);
    result.isa = GetParam();
    return result;
  }
};

TEST_P(Cpu, MatchesTheReference) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    const deltarule_args expected = call.run_reference();
    for (const auto algorithm : {DELTARULE_ALGORITHM_RECURRENT, DELTARULE_ALGORITHM_CHUNKED}) {
      call.args.algorithm = algorithm;
      call.run(context());
      for (const auto result : {&deltarule_args::out, &deltarule_args::final_state}) {
        EXPECT_LE(relative_error(values_of(call.args.*result), values_of(expected.*result)),
                  bound_for(call.args.*result, call.args.q.dtype));
      }
    }
  }
}

void run_backwards(void* calls, int32_t count, void (*task)(void*, int32_t), void* data) {
  ++*static_cast<int*>(calls);
  while (count-- > 0) {
    task(data, count);
  }
}

TEST_P(Cpu, SameBitsOnAnyThreads) {
  int pool_calls = 0;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    call.args.algorithm = seed % 3 == 0 ? DELTARULE_ALGORITHM_RECURRENT : DELTARULE_ALGORITHM_AUTO;
    const Floats alone = call.run(context());
    EXPECT_TRUE(same_bits(call.run(context(3)), alone));
    deltarule_context pooled = context(64);
    pooled.parallel_for = run_backwards;
    pooled.pool = &pool_calls;
    EXPECT_TRUE(same_bits(call.run(pooled), alone));
  }
  EXPECT_GT(pool_calls, 0);
}

TEST_P(Cpu, SameBitsWhenAPromptIsCut) {
  for (uint32_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const int64_t rest = 1 + seed % 12;
    RandomCall call(seed, 64 + rest);
    call.args.flags |= DELTARULE_INVARIANT;
    const Floats whole = call.run(context());

    call.poison_results();
    deltarule_args piece = call.args;
    int64_t done = 0;
    for (const int64_t length : {int64_t{64}, rest}) {
      for (deltarule_tensor* tensor :
           {&piece.q, &piece.k, &piece.v, &piece.g, &piece.beta, &piece.w, &piece.out}) {
        if (tensor->dtype != 0) {
          tensor->data = static_cast<char*>(tensor->data) +
                         done * tensor->stride[1] * element_bytes(tensor->dtype);
          tensor->shape[1] = length;
        }
      }
      forward(piece, context());
      piece.initial_state = piece.final_state;
      done = length;
    }
    EXPECT_TRUE(same_bits(call.results(), whole));
  }
}

// With q = k = 1 and no state, the output is scale * v: a product that is exact in fp32.
TEST_P(Cpu, ConvertsEverySixteenBitValue) {
  constexpr int64_t kRows = 256;
  for (const int32_t dtype : {DELTARULE_BF16, DELTARULE_F16}) {
    for (const float scale : {1.0F, 1.5F, 0.3125F}) {
      Tensors tensors;
      deltarule_args args{};
      args.struct_size = sizeof args;
      args.q = args.k = tensors.add(dtype, {kRows, 1, 1, 1}, Floats(kRows, 1));
      args.v = tensors.add(dtype, {kRows, 1, 1, kRows});
      std::generate_n(static_cast<uint16_t*>(args.v.data), kRows * kRows,
                      [bits = uint16_t{0}]() mutable { return bits++; });
      args.out = tensors.add(dtype, shape_of(args.v));
      args.flags = DELTARULE_HAS_SCALE;
      args.scale = scale;
      forward(args, context());

      Floats products = values_of(args.v);
      for (float& value : products) {
        value =
            std::isfinite(value) && !(std::isnormal(value) && std::abs(value * scale) >= 0x1p-126F)
                ? 0
                : value * scale;
      }
      const Floats expected = values_of(tensors.add(dtype, shape_of(args.v), products));
      EXPECT_TRUE(std::ranges::equal(values_of(args.out), expected,
                                     [](float one, float other) {
                                       return one == other ||
                                              (std::isnan(one) && std::isnan(other));
                                     }))
          << "type " << dtype << ", scale " << scale;
    }
  }
}

TEST_P(Cpu, FlushesDenormalsAndRestoresTheMode) {
  const Call call({.tokens = 9, .key_dim = 128, .value_dim = 128});
  call.v.write(Floats(call.v.read().size(), 0));
  call.initial_state.write(Floats(call.initial_state.read().size(), 1e-39F));
  std::fesetround(FE_UPWARD);
  forward(call.args, context(2));
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  const volatile float rounded_up = smallest / 4;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(rounded_up, 0);
  EXPECT_TRUE(std::ranges::all_of(call.final_state.read(), [](float value) { return value == 0; }));
}

INSTANTIATE_TEST_SUITE_P(, Cpu,
                         testing::Values(DELTARULE_ISA_BASELINE, DELTARULE_ISA_AVX2,
                                         DELTARULE_ISA_AVX512));

TEST(CpuThreads, AForkedChildDoesNotWaitForItsParentsThreads) {
  const Call call({.tokens = 16, .key_dim = 128, .value_dim = 128});
  forward(call.args, cpu_context(2));
  const Floats expected = call.out.read();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    call.out.write(poison(static_cast<int64_t>(expected.size())));
    forward(call.args, cpu_context(2));
    _exit(same_bits(call.out.read(), expected) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace deltarule::test
