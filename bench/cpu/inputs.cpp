#include "inputs.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <random>

#include "core/elements.hpp"
#include "core/views.hpp"
#include "deltarule/deltarule.hpp"

namespace deltarule::bench {
namespace {

using detail::element_bytes;

constexpr int64_t kAlignment = 4096;

// Several times the last-level cache.
int64_t dram_floats() {
  const int64_t bytes = std::max<int64_t>(3 * sysconf(_SC_LEVEL3_CACHE_SIZE), int64_t{256} << 20);
  return bytes / static_cast<int64_t>(sizeof(float));
}

int64_t elements_of(const deltarule_tensor& tensor) { return tensor.shape[0] * tensor.stride[0]; }

// Copies the first `period` elements over the rest: drawing them all would outlast the timing.
void repeat(const deltarule_tensor& tensor, int64_t period, int64_t count) {
  auto* bytes = static_cast<char*>(tensor.data);
  const int64_t size = element_bytes(tensor.dtype);
  for (int64_t first = period; first < count; first += period) {
    std::memcpy(bytes + first * size, bytes, std::min(period, count - first) * size);
  }
}

}  // namespace

Inputs::Inputs(const Row& row)
    : state_count_(row.dram ? 1 + dram_floats() / (row.heads * kDim * kDim) : 1),
      magnitude_(row.denormal ? 1e-39F : 1) {
  const std::vector<int64_t> keys{1, row.tokens, row.qk_heads, kDim};
  const std::vector<int64_t> channels{1, row.tokens, row.heads, kDim};
  const std::vector<int64_t> scalars{1, row.tokens, row.heads};
  const std::vector<int64_t> state{1, row.heads, kDim, kDim};
  const float unit = std::sqrt(3.0F / kDim);
  args_.struct_size = sizeof args_;
  args_.q = uniform(row.dtype, keys, -unit, unit);
  args_.k = uniform(row.dtype, keys, -unit, unit);
  args_.v = uniform(row.dtype, channels, -magnitude_, magnitude_);
  args_.g = uniform(DELTARULE_F32, row.channel_decay ? channels : scalars, -0.1F, 0);
  if (row.channel_gates) {
    args_.beta = uniform(row.dtype, channels, 0, 1);
    args_.w = uniform(row.dtype, channels, 0, 1);
  } else {
    args_.beta = uniform(DELTARULE_F32, scalars, 0, 1);
  }
  args_.out = allocate(row.dtype, channels);
  args_.initial_state = allocate(DELTARULE_F32, state, state_count_);
  args_.final_state = row.copy ? allocate(DELTARULE_F32, state, state_count_) : args_.initial_state;
  args_.state_layout = row.layout;
  args_.head_mapping = DELTARULE_HEADS_TILED;
  reset();
  repeat(args_.initial_state, kDim * kDim, static_cast<int64_t>(states().size()));
  find_expected();
}

deltarule_tensor Inputs::allocate(int32_t dtype, const std::vector<int64_t>& shape,
                                  int64_t copies) {
  deltarule_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.stride[axis] = count;
    count *= shape[axis];
  }
  const int64_t pages = copies * count * element_bytes(dtype) / kAlignment + 1;
  tensor.data = memory_.emplace_back(std::aligned_alloc(kAlignment, pages * kAlignment)).get();
  if (tensor.data == nullptr) {
    throw std::bad_alloc();
  }
  return tensor;
}

deltarule_tensor Inputs::uniform(int32_t dtype, const std::vector<int64_t>& shape, float low,
                                 float high) {
  const deltarule_tensor tensor = allocate(dtype, shape);
  const int64_t period = std::min<int64_t>(elements_of(tensor), 10007);  // a prime: rows differ
  std::mt19937 random(memory_.size());
  std::uniform_real_distribution<double> draw(low, high);
  for (int64_t index = 0; index < period; ++index) {
    detail::store_double(tensor.data, dtype, index, draw(random));
  }
  repeat(tensor, period, elements_of(tensor));
  return tensor;
}

deltarule_args Inputs::args(int64_t state) const {
  deltarule_args args = args_;
  for (deltarule_tensor* tensor : {&args.initial_state, &args.final_state}) {
    tensor->data = static_cast<float*>(tensor->data) + state * elements_of(*tensor);
  }
  return args;
}

std::span<float> Inputs::states() const {
  return {static_cast<float*>(args_.initial_state.data),
          static_cast<size_t>(state_count_ * elements_of(args_.initial_state))};
}

void Inputs::reset() {
  for (int64_t index = 0; index < kDim * kDim; ++index) {
    const int64_t symmetric = (index / kDim + 1) * (index % kDim + 1) % 101;
    states()[index] = magnitude_ * static_cast<float>(symmetric - 50) / 500;
  }
  repeat(args_.initial_state, kDim * kDim, elements_of(args_.initial_state));
  std::memset(args_.out.data, 0xFF, elements_of(args_.out) * element_bytes(args_.out.dtype));
}

void Inputs::find_expected() {
  deltarule_args head = args_;
  for (deltarule_tensor* tensor : {&head.q, &head.k, &head.v, &head.g, &head.beta, &head.w}) {
    tensor->shape[2] = 1;
  }
  head.initial_state.shape[1] = 1;
  head.final_state = {};
  head.out = expected_ = allocate(head.v.dtype, {1, head.v.shape[1], 1, kDim});
  head.algorithm = DELTARULE_ALGORITHM_REFERENCE;
  forward(head, cpu_context(1));
}

double Inputs::error_of(const void* output) const {
  double error = 0;
  double size = 0;
  for (int64_t index = 0; index < elements_of(expected_); ++index) {
    const int64_t offset = index / kDim * args_.out.stride[1] + index % kDim;
    const double expected = detail::load_double(expected_.data, expected_.dtype, index);
    error += std::pow(detail::load_double(output, expected_.dtype, offset) - expected, 2);
    size += expected * expected;
  }
  // Denormals are flushed, so such a row's error is absolute.
  return std::sqrt(magnitude_ < 1 ? error : error / size);
}

}  // namespace deltarule::bench
