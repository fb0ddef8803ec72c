// Sums the parts of a gate's gradient over the value heads that share it, and those of a_log's and
// dt_bias's over the chunks. The order is fixed, so every run gives the same bits.
#include "cuda/backward/common/moves.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kParameterThreads = 1024;
constexpr int kParameterGroup = 8;  // channels that one block sums

__global__ void sum_gate(const __grid_constant__ Work work, const GateTarget parts,
                         const TokenView gradient) {
  const ChunkHead place(work, gradient.heads);
  const int channels = gradient.per_channel ? parts.width : 1;
  const int siblings = work.problem.value_heads / gradient.heads;
  const TokenWindow result(gradient, place.chunk, sibling_head(gradient, place.head, 0), channels);
  for (int index = thread_index(); index < place.chunk.rows * channels; index += kThreads) {
    const int row = index / channels;
    float sum = 0;
    for (int sibling = 0; sibling < siblings; ++sibling) {
      const float* first = static_cast<const float*>(parts.view.data) +
                           parts.view.offset(place.chunk.batch, place.chunk.first_row + row,
                                             sibling_head(gradient, place.head, sibling));
      for (int part = index % channels; part < parts.width; part += channels) {
        sum += first[part];
      }
    }
    result.store(row, index % channels, sum);
  }
}

// A block sums one head's a_log or dt_bias, or a group of the latter's channels.
__global__ void sum_parameter(const __grid_constant__ Work work, unsigned rate_blocks) {
  __shared__ float warp_sums[kParameterThreads / 32][kParameterGroup];
  const Problem& problem = work.problem;
  ptx::wait_for_prior_grid();
  const bool of_rate = blockIdx.y < rate_blocks;
  const float* parts = of_rate ? work.plan.d_a_log : work.plan.d_dt_bias;
  const ParameterView& gradient = of_rate ? work.gradients.a_log : work.gradients.dt_bias;
  const int channels = gradient.channel_stride != 0 ? problem.key_dim : 1;
  const int group = channels == 1 ? 1 : kParameterGroup;
  const int head = static_cast<int>(blockIdx.x);
  const int channel =
      static_cast<int>(of_rate ? 0 : blockIdx.y - rate_blocks) * group + thread_index() % group;
  const int siblings = problem.value_heads / problem.g.heads;
  const int width = work.plan.parameter_parts;
  // A record's terms go to neighbouring threads, and the records to the rest.
  const int terms = width / channels;
  const int sharers = terms >= 32 ? 32 : 1;
  const int member = thread_index() / group;

  float sum = 0;
  for (int slot = member / sharers; channel < channels && slot < work.plan.chunk_slots;
       slot += kParameterThreads / group / sharers) {
    for (int sibling = 0; sibling < siblings && find_chunk(work, slot).rows != 0; ++sibling) {
      const float* record =
          parts + record_of(work, slot, sibling_head(problem.g, head, sibling)) * width + channel;
#pragma unroll 4
      for (int term = member % sharers; term < terms; term += sharers) {
        sum += record[term * channels];
      }
    }
  }
  sum = group == 1 ? warp_sum(sum) : sum_lanes<kParameterGroup, 16>(sum);
  if (lane_index() < group) {
    warp_sums[thread_index() / 32][lane_index()] = sum;
  }
  __syncthreads();  // every warp's sum is stored
  if (thread_index() < group && channel < channels) {
    float total = 0;
    for (const auto& sums : warp_sums) {
      total += sums[thread_index()];
    }
    store_element(const_cast<void*>(gradient.data), gradient.dtype,
                  head * gradient.head_stride + channel, total);
  }
}

}  // namespace

Status launch_sum_gates(const Work& work, const Queue& queue) {
  const Plan& plan = work.plan;
  const Gradients& gradients = work.gradients;
  const auto gate = [&](const GateTarget& parts, const TokenView& gradient) {
    return parts.width != 0 && plan.chunk_slots != 0
               ? gpu::launch(sum_gate, chunk_grid(work, gradient.heads, kThreads), queue, work,
                             parts, gradient)
               : Status{};
  };
  DELTARULE_TRY(gate(plan.d_g, gradients.g));
  DELTARULE_TRY(gate(plan.d_beta, gradients.beta));
  DELTARULE_TRY(gate(plan.d_w, gradients.w));
  if (!gradients.wants_parameters()) {
    return {};
  }
  const unsigned rate_blocks = gradients.a_log.present() ? 1 : 0;
  const int bias_channels = gradients.dt_bias.channel_stride != 0 ? work.problem.key_dim : 1;
  const unsigned bias_blocks =
      gradients.dt_bias.present() ? ceil_div(bias_channels, kParameterGroup) : 0;
  const Grid grid{.blocks = dim3(work.problem.g.heads, rate_blocks + bias_blocks),
                  .threads = kParameterThreads,
                  .overlaps_prior = true};
  return gpu::launch(sum_parameter, grid, queue, work, rate_blocks);
}

}  // namespace deltarule::detail::gpu::backward
