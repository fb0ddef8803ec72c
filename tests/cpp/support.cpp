#include "support.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#if DELTARULE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace deltarule::test {

std::shared_ptr<void> allocate([[maybe_unused]] deltarule_device device, size_t bytes) {
#if DELTARULE_WITH_CUDA
  if (device == DELTARULE_CUDA) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
    return {memory, cudaFree};
  }
#endif
  return {std::malloc(bytes), std::free};
}

void copy([[maybe_unused]] deltarule_device device, void* to, const void* from, size_t bytes) {
#if DELTARULE_WITH_CUDA
  if (device == DELTARULE_CUDA) {
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    ASSERT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return;
  }
#endif
  if (bytes != 0) {
    std::memcpy(to, from, bytes);
  }
}

Floats uniform(uint32_t seed, int64_t count, float low, float high) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<float> distribution(low, high);
  Floats values(count);
  for (float& value : values) {
    value = distribution(engine);
  }
  return values;
}

Floats unit_rows(uint32_t seed, int64_t count, int64_t dim) {
  const float bound = std::sqrt(2.5F / static_cast<float>(dim));
  return uniform(seed, count, -bound, bound);
}

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  EXPECT_EQ(actual.size(), expected.size());
  double error = 0;
  double norm = 0;
  for (size_t index = 0; index < std::min(actual.size(), expected.size()); ++index) {
    error += std::pow(double{actual[index]} - expected[index], 2);
    norm += std::pow(double{expected[index]}, 2);
  }
  if (std::isnan(error)) {
    return INFINITY;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

bool same_bits(const Floats& one, const Floats& other) {
  return std::ranges::equal(std::as_bytes(std::span(one)), std::as_bytes(std::span(other)));
}

deltarule_context context_for(deltarule_device device) {
  return device == DELTARULE_CPU ? cpu_context() : cuda_context(0, nullptr);
}

deltarule_status run_on(deltarule_device device, const deltarule_args& args) {
  deltarule_context context = context_for(device);
  context.workspace_bytes = plan_forward(args, context).workspace_bytes;
  const auto workspace = allocate(device, context.workspace_bytes);  // freeing waits for the GPU
  context.workspace = workspace.get();
  return deltarule_forward(&args, &context);
}

std::string device_name(const testing::TestParamInfo<deltarule_device>& info) {
  return info.param == DELTARULE_CPU ? "Cpu" : "Gpu";
}

namespace {

int64_t key_elements(const Sizes& sizes) {
  return sizes.batch * sizes.tokens * sizes.qk_heads * sizes.key_dim;
}
int64_t gate_elements(const Sizes& sizes) { return sizes.batch * sizes.tokens * sizes.value_heads; }
int64_t state_elements(const Sizes& sizes) {
  return sizes.states * sizes.value_heads * sizes.key_dim * sizes.value_dim;
}

}  // namespace

Call::Call(const Sizes& sizes, deltarule_device device)
    : q(device, unit_rows(1, key_elements(sizes), sizes.key_dim)),
      k(device, unit_rows(2, key_elements(sizes), sizes.key_dim)),
      v(device, uniform(3, gate_elements(sizes) * sizes.value_dim, -1, 1)),
      g(device, uniform(4, gate_elements(sizes), -0.1F, 0)),
      beta(device, uniform(5, gate_elements(sizes), 0, 1)),
      initial_state(device, uniform(6, state_elements(sizes), -1, 1)),
      out(device, poison(gate_elements(sizes) * sizes.value_dim)),
      final_state(device, poison(state_elements(sizes))),
      args(View(q.data(), {sizes.batch, sizes.tokens, sizes.qk_heads, sizes.key_dim}),
           View(k.data(), {sizes.batch, sizes.tokens, sizes.qk_heads, sizes.key_dim}),
           View(v.data(), {sizes.batch, sizes.tokens, sizes.value_heads, sizes.value_dim}),
           View(out.data(), {sizes.batch, sizes.tokens, sizes.value_heads, sizes.value_dim})) {
  args.g = View(g.data(), {sizes.batch, sizes.tokens, sizes.value_heads});
  args.beta = View(beta.data(), {sizes.batch, sizes.tokens, sizes.value_heads});
  args.initial_state = args.final_state =
      View(initial_state.data(), {sizes.states, sizes.value_heads, sizes.key_dim, sizes.value_dim});
  args.final_state.data = final_state.data();
}

}  // namespace deltarule::test
