// What a GPU call promises beyond its numbers: pointers, workspace, graphs, streams and threads.
#include <thread>

#include "../support.hpp"
#include "core/elements.hpp"
#include "stream.hpp"

namespace deltarule::test {
namespace {

using Lengths = std::vector<int32_t>;

constexpr Sizes kPacked{.batch = 1, .tokens = 700, .key_dim = 128, .value_dim = 128, .states = 5};

struct Kernel {
  const char* name;
  deltarule_algorithm algorithm;
  deltarule_isa isa;
  deltarule_dtype dtype;
  double bound;
};

// Call's fp32 buffers, holding a packed batch whose q, k, v and output are of the kernel's type.
struct PackedCall : Call {
  PackedCall(deltarule_device device, const Kernel& kernel, const Lengths& bounds)
      : Call(kPacked, device), cu_seqlens(device, bounds), context(context_for(device)) {
    for (const Buffer<float>* input : {&q, &k, &v}) {
      const Floats values = input->read();
      Floats narrowed(values.size());
      for (int64_t index = 0; index < std::ssize(values); ++index) {
        detail::store_double(narrowed.data(), kernel.dtype, index, values[index]);
      }
      input->write(narrowed);
    }
    args.q.dtype = args.k.dtype = args.v.dtype = args.out.dtype = kernel.dtype;
    args.cu_seqlens = View(cu_seqlens.data(), {kPacked.states + 1});
    args.algorithm = device == DELTARULE_CPU ? DELTARULE_ALGORITHM_REFERENCE : kernel.algorithm;
    if (device == DELTARULE_CPU) {
      args.out.dtype = DELTARULE_F32;
      return;
    }
    context.isa = kernel.isa;
    const deltarule_plan plan = plan_forward(args, context);
    EXPECT_STREQ(plan.kernel, kernel.name);
    // Misaligned, and full of NaN.
    workspace = allocate(device, plan.workspace_bytes + 1);
    EXPECT_EQ(cudaMemset(workspace.get(), 0xFF, plan.workspace_bytes + 1), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    context.workspace = static_cast<char*>(workspace.get()) + 1;
    context.workspace_bytes = plan.workspace_bytes;
  }

  [[nodiscard]] Floats output() const {
    const Floats stored = out.read();
    Floats values(stored.size());
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      values[index] = detail::load_double(stored.data(), args.out.dtype, index);
    }
    return values;
  }

  Buffer<int32_t> cu_seqlens;
  deltarule_context context;
  std::shared_ptr<void> workspace;
};

class GpuCalls : public testing::TestWithParam<Kernel> {
 protected:
  void SetUp() override {
    if (deltarule_supports(DELTARULE_CUDA, 0, GetParam().isa) == 0) {
      GTEST_SKIP() << "no such GPU";
    }
  }

  static void expect_right(const PackedCall& call, const Lengths& bounds) {
    const PackedCall oracle(DELTARULE_CPU, GetParam(), bounds);
    forward(oracle.args);
    EXPECT_LE(relative_error(call.output(), oracle.output()), GetParam().bound);
    EXPECT_LE(relative_error(call.final_state.read(), oracle.final_state.read()), GetParam().bound);
  }

  const Lengths ragged_{0, 1, 1, 130, 195, 690};
};

TEST_P(GpuCalls, AGraphFollowsTheLengths) {
  PackedCall call(DELTARULE_CUDA, GetParam(), ragged_);
  const Stream stream = new_stream();
  call.context.stream = stream.get();
  const Graph graph = capture(stream, [&] { forward(call.args, call.context); });
  for (const Lengths& bounds :
       {ragged_, Lengths{0, 700, 700, 700, 700, 700}, Lengths{3, 4, 5, 6, 7, 8}}) {
    call.cu_seqlens.write(bounds);
    ASSERT_EQ(cudaGraphLaunch(graph.get(), stream.get()), cudaSuccess);
    expect_right(call, bounds);
  }
}

TEST_P(GpuCalls, ThreadsOnTheirOwnStreamsRepeatTheSameBits) {
  constexpr int kRounds = 20;
  constexpr int kCallsPerRound = 50;
  const PackedCall first(DELTARULE_CUDA, GetParam(), ragged_);
  forward(first.args, first.context);
  expect_right(first, ragged_);
  const Floats out = first.out.read();
  const Floats state = first.final_state.read();

  const auto repeat = [&] {
    PackedCall call(DELTARULE_CUDA, GetParam(), ragged_);
    const Stream stream = new_stream();
    call.context.stream = stream.get();
    for (int round = 0; round < kRounds; ++round) {
      for (int index = 0; index < kCallsPerRound; ++index) {
        ASSERT_EQ(deltarule_forward(&call.args, &call.context), DELTARULE_OK);
      }
      ASSERT_TRUE(same_bits(call.out.read(), out) && same_bits(call.final_state.read(), state));
    }
  };
  const std::jthread one(repeat);
  const std::jthread other(repeat);
}

TEST_P(GpuCalls, TheFirstCudaCallOfAThreadMayBeOurs) {
  const PackedCall call(DELTARULE_CUDA, GetParam(), ragged_);
  std::jthread([&] {
    EXPECT_EQ(deltarule_forward(&call.args, &call.context), DELTARULE_OK) << deltarule_last_error();
  }).join();
  expect_right(call, ragged_);
}

TEST_P(GpuCalls, KnownPointersChangeNoResult) {
  PackedCall call(DELTARULE_CUDA, GetParam(), ragged_);
  call.args.flags |= DELTARULE_KNOWN_POINTERS;
  forward(call.args, call.context);
  expect_right(call, ragged_);
}

TEST_P(GpuCalls, BadMemoryIsRefusedBeforeAnythingIsWritten) {
  const PackedCall call(DELTARULE_CUDA, GetParam(), ragged_);
  const Floats untouched = call.final_state.read();
  const auto refusal = [](const deltarule_args& args, const deltarule_context& context) {
    EXPECT_EQ(deltarule_forward(&args, &context), DELTARULE_INVALID_VALUE);
    return std::string(deltarule_last_error());
  };
  Args on_host = call.args;
  on_host.cu_seqlens = View(ragged_.data(), {kPacked.states + 1});
  EXPECT_EQ(refusal(on_host, call.context),
            "cu_seqlens: expected memory on CUDA device 0, got host memory");
  if (call.context.workspace_bytes > 0) {
    deltarule_context spoiled = call.context;
    --spoiled.workspace_bytes;
    EXPECT_TRUE(refusal(call.args, spoiled).starts_with("context.workspace: expected the plan's"));
    spoiled = call.context;
    spoiled.workspace = call.v.data();
    EXPECT_TRUE(refusal(call.args, spoiled).ends_with("an overlap"));
  }
  EXPECT_TRUE(same_bits(call.final_state.read(), untouched));
}

INSTANTIATE_TEST_SUITE_P(, GpuCalls,
                         testing::Values(Kernel{"cuda_step", DELTARULE_ALGORITHM_RECURRENT,
                                                DELTARULE_ISA_BEST, DELTARULE_F32, kOrdinaryBound},
                                         Kernel{"sm80_chunked", DELTARULE_ALGORITHM_CHUNKED,
                                                DELTARULE_ISA_SM80, DELTARULE_F32, kOrdinaryBound},
                                         Kernel{"sm90_chunked", DELTARULE_ALGORITHM_CHUNKED,
                                                DELTARULE_ISA_SM90, DELTARULE_BF16, 5e-3}),
                         [](const auto& kernel) { return kernel.param.name; });

}  // namespace
}  // namespace deltarule::test
