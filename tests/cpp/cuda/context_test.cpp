// A call leaves the application's CUDA state as it found it: contexts, captures and last error.
#include <algorithm>
#include <thread>

#include "../support.hpp"
#include "cuda/runtime/driver.hpp"
#include "deltarule/drop_ins.h"
#include "stream.hpp"

namespace deltarule::test {
namespace {

using detail::gpu::driver_function;

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent")(&context), CUDA_SUCCESS);
  return context;
}

// Through a drop-in, and long enough to be chunked, so that it allocates as well as launches.
class Prefill {
 public:
  explicit Prefill(deltarule_device device) : call_({1, kTokens, 1, 1, kDim, kDim}, device) {}

  void run(const deltarule_context& context) const {
    const float* keys = call_.k.data();
    EXPECT_EQ(deltarule_burn_fused_recurrent(
                  &context, call_.q.data(), keys, call_.v.data(), keys, keys, call_.v.data(),
                  call_.out.data(), call_.initial_state.data(), 1, 1, 1, kTokens, kDim, kDim, 1),
              DELTARULE_OK)
        << deltarule_last_error();
  }

  void expect_right() const {
    const Prefill on_cpu(DELTARULE_CPU);
    on_cpu.run(cpu_context());
    EXPECT_LE(relative_error(call_.out.read(), on_cpu.call_.out.read()), kHardCaseBound);
  }

 private:
  static constexpr int kTokens = 100;
  static constexpr int kDim = 64;

  Call call_;
};

TEST(GpuContext, AThreadWithoutOneIsLeftWithout) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const Prefill prefill(DELTARULE_CUDA);
  std::jthread([&] {
    prefill.run(cuda_context(0, nullptr));
    EXPECT_EQ(current_context(), nullptr);
  }).join();
  prefill.expect_right();
}

TEST(GpuContext, TheCallersOwnIsUsedAndKept) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const auto create = driver_function<PFN_cuCtxCreate_v11040>("cuCtxCreate");
  CUcontext own = nullptr;
  ASSERT_EQ(create(&own, nullptr, 0, 0, 0), CUDA_SUCCESS);
  {
    const Prefill prefill(DELTARULE_CUDA);
    const Stream stream = new_stream();
    prefill.run(cuda_context(0, stream.get()));
    EXPECT_EQ(current_context(), own);
    prefill.expect_right();
  }
  EXPECT_EQ(driver_function<PFN_cuCtxDestroy_v4000>("cuCtxDestroy")(own), CUDA_SUCCESS);
}

TEST(GpuContext, AnotherThreadsCaptureIsNotSpoiled) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const Prefill captured(DELTARULE_CUDA);
  const Prefill eager(DELTARULE_CUDA);
  const Stream capturing = new_stream();
  const Stream other = new_stream();
  const Graph graph = capture(capturing, [&] {
    std::jthread([&] { eager.run(cuda_context(0, other.get())); }).join();
    captured.run(cuda_context(0, capturing.get()));
  });
  ASSERT_EQ(cudaGraphLaunch(graph.get(), capturing.get()), cudaSuccess);
  captured.expect_right();
  eager.expect_right();
}

TEST(GpuContext, PinnedAndManagedMemoryAreAccepted) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const Call on_cpu;
  forward(on_cpu.args);
  const Floats values = on_cpu.v.read();
  const size_t bytes = (values.size() + 1) * sizeof(float);
  void* pinned = nullptr;
  void* managed = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, bytes), cudaSuccess);
  ASSERT_EQ(cudaMallocManaged(&managed, bytes), cudaSuccess);
  for (void* memory : {pinned, managed}) {
    Call call({}, DELTARULE_CUDA);
    float* inside = static_cast<float*>(memory) + 1;
    std::ranges::copy(values, inside);
    call.args.v.data = inside;
    forward(call.args, cuda_context(0, cudaStreamPerThread));
    EXPECT_LE(relative_error(call.out.read(), on_cpu.out.read()), kOrdinaryBound);
  }
  EXPECT_EQ(cudaFreeHost(pinned), cudaSuccess);
  EXPECT_EQ(cudaFree(managed), cudaSuccess);
}

TEST(GpuContext, ARefusalLeavesNoCudaError) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const Call on_host;
  for (const int32_t device : {0, 1000}) {
    const deltarule_context context = cuda_context(device, nullptr);
    EXPECT_EQ(deltarule_forward(&on_host.args, &context), DELTARULE_INVALID_VALUE);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }
}

}  // namespace
}  // namespace deltarule::test
