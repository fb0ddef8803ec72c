// The small kernels around the three passes: a packed batch's table of chunks, bf16 copies of
// inputs, and the sums for shared gates and parameters.
#include "cuda/backward/common/moves.cuh"

namespace deltarule::detail::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kWideThreads = 1024;
constexpr int kParameterGroup = 8;  // channels that one block sums

// One block.
__global__ void index_chunks(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  for (int64_t slot = thread_index(); slot < work.plan.chunk_slots; slot += kWideThreads) {
    work.plan.chunks[slot] = {};
  }
  __syncthreads();
  // Each thread takes whole sequences if there are many, else a share of one.
  const int sharers = problem.sequences < 256 ? 32 : 1;
  for (int64_t index = thread_index() / sharers; index < problem.sequences;
       index += kWideThreads / sharers) {
    const Sequence sequence = resolve_sequence(problem, index);
    for (int64_t done = thread_index() % sharers * kChunk; done < sequence.length;
         done += sharers * kChunk) {
      const int64_t left = sequence.length - done;
      work.plan.chunks[first_slot(work, sequence, index) + done / kChunk] = {
          0, static_cast<int>(sequence.first_row + done),
          static_cast<int>(left < kChunk ? left : kChunk)};
    }
  }
}

template <int kPlanes>
__global__ void copy_rows(const __grid_constant__ Work work, const TokenView view, const Rows rows,
                          int channels) {
  const ChunkHead place(work, view.heads);
  const TokenWindow source(view, place.chunk, sibling_head(view, place.head, 0), channels);
  const auto copy = RowWindow<kPlanes>::of(rows, place.chunk, place.head);
  const int pieces = rows.columns / kPiece;
  for (int index = thread_index(); index < place.chunk.rows * pieces; index += kThreads) {
    const int column = index % pieces * kPiece;
    copy.store_piece(index / pieces, column, source.load_piece(index / pieces, column));
  }
}

// dv = w dR and dw = v dR, where the gradient kernel has not formed them.
__global__ void split_write_gate(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  const ChunkHead place(work, problem.value_heads);
  const auto window = [&](const TokenView& view) {
    return TokenWindow(view, place.chunk, place.head, problem.value_dim);
  };
  const TokenWindow values = window(problem.v);
  const TokenWindow writes = window(problem.w);
  const TokenWindow d_values = window(work.gradients.v);
  const TokenWindow d_writes = window(work.plan.d_w.view);
  const auto d_residuals = RowWindow<1>::of(work.plan.d_residual, place.chunk, place.head);
  const int pieces = d_residuals.columns / kPiece;
  for (int index = thread_index(); index < place.chunk.rows * pieces; index += kThreads) {
    const int row = index / pieces;
    const int column = index % pieces * kPiece;
    const Piece d_residual = load_planes<1>(d_residuals.at(row, column), 0);
    Piece d_value = writes.load_piece(row, column);
    Piece d_write = values.load_piece(row, column);
#pragma unroll
    for (int channel = 0; channel < kPiece; ++channel) {
      d_value.at[channel] *= d_residual.at[channel];
      d_write.at[channel] *= d_residual.at[channel];
    }
    d_values.store_piece(row, column, d_value);
    d_writes.store_piece(row, column, d_write);
  }
}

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

// A block sums one head's parameter, or a group of its channels.
__global__ void sum_parameter(const __grid_constant__ Work work, const float* parts,
                              const ParameterView gradient, int channels) {
  __shared__ float warp_sums[kWideThreads / 32][kParameterGroup];
  const Problem& problem = work.problem;
  const int group = channels == 1 ? 1 : kParameterGroup;
  const int head = static_cast<int>(blockIdx.x);
  const int channel = static_cast<int>(blockIdx.y) * group + thread_index() % group;
  const int siblings = problem.value_heads / problem.g.heads;
  const int width = work.plan.parameter_parts;
  // A record's terms go to neighbouring threads, and the records to the rest.
  const int terms = width / channels;
  const int sharers = terms >= 32 ? 32 : 1;
  const int member = thread_index() / group;

  float sum = 0;
  for (int slot = member / sharers; channel < channels && slot < work.plan.chunk_slots;
       slot += kWideThreads / group / sharers) {
    for (int sibling = 0; sibling < siblings && find_chunk(work, slot).rows != 0; ++sibling) {
      const float* record =
          parts + record_of(work, slot, sibling_head(problem.g, head, sibling)) * width + channel;
#pragma unroll 4
      for (int term = member % sharers; term < terms; term += sharers) {
        sum += record[term * channels];
      }
    }
  }
  sum = group == 1 ? sum_lanes<1, 16>(sum) : sum_lanes<kParameterGroup, 16>(sum);
  if (lane_index() < group) {
    warp_sums[thread_index() / 32][lane_index()] = sum;
  }
  __syncthreads();
  if (thread_index() < group && channel < channels) {
    float total = 0;
    for (const auto& sums : warp_sums) {
      total += sums[thread_index()];
    }
    gpu::store_element(const_cast<void*>(gradient.data), gradient.dtype,
                       head * gradient.head_stride + channel, total);
  }
}

}  // namespace

Status launch_index(const Work& work, const gpu::Queue& queue) {
  return gpu::launch(index_chunks, {.blocks = dim3(1), .threads = kWideThreads}, queue, work);
}

Status launch_copies(const Work& work, const gpu::Queue& queue) {
  const auto copy = [&](const TokenView& view, const Rows& rows, int channels) {
    return rows.is_copy
               ? gpu::launch(
                     with_planes(work.plan, [&]<int kPlanes>() { return &copy_rows<kPlanes>; }),
                     chunk_grid(work, view.heads, kThreads), queue, work, view, rows, channels)
               : Status{};
  };
  const Problem& problem = work.problem;
  DELTARULE_TRY(copy(problem.q, work.plan.query, problem.key_dim));
  DELTARULE_TRY(copy(problem.k, work.plan.key, problem.key_dim));
  DELTARULE_TRY(copy(problem.v, work.plan.value, problem.value_dim));
  return copy(work.gradients.out, work.plan.d_out, problem.value_dim);
}

Status launch_write_gate(const Work& work, const gpu::Queue& queue) {
  return gpu::launch(split_write_gate, chunk_grid(work, work.problem.value_heads, kThreads), queue,
                     work);
}

Status launch_sums(const Work& work, const gpu::Queue& queue) {
  const Plan& plan = work.plan;
  const Gradients& gradients = work.gradients;
  const auto gate = [&](const GateTarget& parts, const TokenView& gradient) {
    return parts.width != 0 && plan.chunk_slots != 0
               ? gpu::launch(sum_gate, chunk_grid(work, gradient.heads, kThreads), queue, work,
                             parts, gradient)
               : Status{};
  };
  const auto parameter = [&](const float* parts, const ParameterView& gradient) {
    const int channels = gradient.channel_stride != 0 ? work.problem.key_dim : 1;
    const gpu::Grid grid{.blocks = dim3(work.problem.g.heads, ceil_div(channels, kParameterGroup)),
                         .threads = kWideThreads};
    return gradient.present()
               ? gpu::launch(sum_parameter, grid, queue, work, parts, gradient, channels)
               : Status{};
  };
  DELTARULE_TRY(gate(plan.d_g, gradients.g));
  DELTARULE_TRY(gate(plan.d_beta, gradients.beta));
  DELTARULE_TRY(gate(plan.d_w, gradients.w));
  DELTARULE_TRY(parameter(plan.d_a_log, gradients.a_log));
  return parameter(plan.d_dt_bias, gradients.dt_bias);
}

}  // namespace deltarule::detail::backward
