#include <algorithm>
#include <bit>

#include "core/sequence.hpp"
#include "cuda/backward/common/sum_parts.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 512;
constexpr int kMostSums = 5;
constexpr int kTermsInFlight = 16;

struct Job {
  PartSum sum;
  int32_t sharers = 1;  // the threads that take one element's terms
  uint32_t end_block = 0;
};

struct Jobs {
  Job at[kMostSums];
};

// By the whole block.
__device__ __forceinline__ bool has_unreported_fault(const Problem& problem) {
  const bool may_have = problem.screened != nullptr && problem.faults == nullptr;
  bool found = false;
  for (int64_t index = thread_index(); may_have && index < problem.sequences; index += kThreads) {
    found |= resolve_sequence(problem, index).skipped;
  }
  return __syncthreads_or(found ? 1 : 0) != 0;
}

__global__ void __launch_bounds__(kThreads)
    sum_parts(const __grid_constant__ Problem problem, const __grid_constant__ Jobs jobs) {
  __shared__ float shares[kThreads];
  const Job* job = jobs.at;
  uint32_t first_block = 0;
  while (blockIdx.x >= job->end_block) {
    first_block = job++->end_block;
  }
  const PartSum& sum = job->sum;
  const int width = kThreads / job->sharers;
  const int64_t element = int64_t{blockIdx.x - first_block} * width + thread_index() % width;
  const bool exists = element < int64_t{sum.channels} * sum.target.columns;

  ptx::wait_for_prior_grid();
  float share = 0;
#pragma unroll 1
  for (int64_t first = thread_index() / width; exists && first < sum.terms;
       first += int64_t{kTermsInFlight} * job->sharers) {
    float terms[kTermsInFlight];
#pragma unroll
    for (int index = 0; index < kTermsInFlight; ++index) {
      const int64_t term = first + index * job->sharers;
      terms[index] = term < sum.terms ? sum.parts[term * sum.term_stride + element] : 0.0F;
    }
#pragma unroll
    for (const float term : terms) {
      share += term;
    }
  }
  shares[thread_index()] = share;
  const bool faulty = has_unreported_fault(problem);
  for (int half = kThreads / 2; half >= width; half /= 2) {
    if (thread_index() < half) {
      shares[thread_index()] += shares[thread_index() + half];
    }
    __syncthreads();  // this level's sums are stored
  }
  if (exists && thread_index() < width) {
    store_element(sum.target.data, sum.target.dtype,
                  element % sum.channels * sum.target.channel_stride +
                      element / sum.channels * sum.target.column_stride,
                  faulty ? __builtin_nanf("") : shares[thread_index()]);
  }
}

}  // namespace

Status launch_sum_parts(const Problem& problem, std::initializer_list<PartSum> sums,
                        const Queue& queue) {
  Jobs jobs;
  Job* job = jobs.at;
  uint32_t blocks = 0;
  for (const PartSum& sum : sums) {
    const int64_t elements = sum.target.present() ? int64_t{sum.channels} * sum.target.columns : 0;
    const auto sharers = static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(
        std::clamp<int64_t>(ceil_div<int64_t>(sum.terms, kTermsInFlight), 1, kThreads / 4))));
    blocks += static_cast<uint32_t>(ceil_div<int64_t>(elements * sharers, kThreads));
    *job++ = {sum, sharers, blocks};
  }
  return blocks == 0 ? Status{}
                     : launch(sum_parts,
                              {.blocks = dim3(blocks), .threads = kThreads, .overlaps_prior = true},
                              queue, problem, jobs);
}

}  // namespace deltarule::detail::gpu::backward
