// How a thread of the layer's passes goes down four channels of a run of rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/sequence.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/lanes.cuh"
#include "cuda/tile/row.cuh"
#include "plan/backward_layer.hpp"

namespace deltarule::detail::gpu::backward {

// What all of a pass's tensors are like: aligned pieces of bf16, aligned quads of any type, or
// neither. The arithmetic is the same for each.
enum class Access : uint8_t { kPieces, kQuads, kElements };

// `sizes` has the bits of their widths.
inline Access access_of(std::initializer_list<TokenView> views, int32_t sizes) {
  const auto all_aligned = [&](int elements, bool to_bf16) {
    return std::all_of(views.begin(), views.end(), [&](const TokenView& view) {
      const auto bytes = static_cast<uintptr_t>(elements) * element_bytes(view.dtype);
      const int64_t strides = sizes | view.batch_stride | view.token_stride | view.head_stride;
      return !view.present() ||
             (reinterpret_cast<uintptr_t>(view.data) % bytes == 0 && strides % elements == 0 &&
              (!to_bf16 || view.dtype == DELTARULE_BF16));
    });
  };
  if (all_aligned(kPiece, true)) {
    return Access::kPieces;
  }
  return all_aligned(kQuad, false) ? Access::kQuads : Access::kElements;
}

// Calls visit.operator()<access>().
template <typename Visit>
auto with_access(Access access, const Visit& visit) {
  if (access == Access::kPieces) {
    return visit.template operator()<Access::kPieces>();
  }
  return access == Access::kQuads ? visit.template operator()<Access::kQuads>()
                                  : visit.template operator()<Access::kElements>();
}

// Up to four channels of one head.
struct Quad {
  int head;
  int first;
  int count;
};

// A quad of one sequence in one tensor, token after token. What does not exist reads as zero.
template <Access kAccess>
class QuadCursor {
 public:
  static constexpr bool kVectorised = kAccess != Access::kElements;
  using Raw = RawFour<kVectorised>;

  QuadCursor() = default;
  __device__ __forceinline__ QuadCursor(const TokenView& view, const Quad& quad,
                                        const Sequence& sequence, int token)
      : dtype_(kAccess == Access::kPieces ? DELTARULE_BF16 : view.dtype),
        count_(view.present() ? quad.count : 0),
        token_bytes_(view.token_stride * element_bytes(dtype_)),
        data_(static_cast<char*>(view.data) + (sequence.first_row + token) * token_bytes_ +
              (sequence.batch * view.batch_stride + quad.head * view.head_stride + quad.first) *
                  element_bytes(dtype_)) {}

  // `shift` counts channels from the quad's.
  [[nodiscard]] __device__ __forceinline__ Raw load(bool exists, int shift = 0) const {
    return {Row{data_, dtype_}.from(shift), exists ? count_ - shift : 0};
  }
  __device__ __forceinline__ void store(bool exists, const Four& values, int shift = 0) const {
    store_elements<kVectorised>(data_, dtype_, shift, values, exists ? count_ - shift : 0);
  }
  __device__ __forceinline__ void advance(int tokens = 1) { data_ += tokens * token_bytes_; }
  [[nodiscard]] __device__ __forceinline__ bool is_empty() const { return count_ <= 0; }
  [[nodiscard]] __device__ __forceinline__ const char* data() const { return data_; }

 private:
  int dtype_;
  int count_;
  int64_t token_bytes_;
  char* data_;
};

template <typename Visit>
__device__ __forceinline__ void for_quad(const Visit& visit) {
#pragma unroll
  for (int channel = 0; channel < kQuad; ++channel) {
    visit(channel);
  }
}

// Some columns of one run.
struct RunBlock {
  int run;
  int thread;  // among all the columns'
  int first_row;
  int rows;

  __device__ __forceinline__ explicit RunBlock(const RowRuns& runs, unsigned block = blockIdx.x)
      : run(static_cast<int>(block / runs.column_blocks)),
        thread(static_cast<int>(block % runs.column_blocks) * kLayerThreads + thread_index()),
        first_row(run * runs.rows),
        rows(runs.rows) {}
};

// The last sequence that starts at or before `row`. First rows never fall.
__device__ __forceinline__ int sequence_at(const Problem& problem, int row) {
  if (!problem.cu_seqlens.present()) {
    return row / static_cast<int>(problem.tokens);
  }
  int first = 0;
  for (auto count = static_cast<int>(problem.sequences); count > 1; count -= count / 2) {
    first += problem.screened[first + count / 2].first_row <= row ? count / 2 : 0;
  }
  return first;
}

// Calls body(sequence, its index, begin, end) for the tokens of each sequence in the run.
template <typename Body>
__device__ __forceinline__ void for_run(const Problem& problem, const RunBlock& block,
                                        const Body& body) {
  const int first_row = block.first_row;
#pragma unroll 1
  for (int index = sequence_at(problem, first_row); index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const int64_t before = first_row - sequence.batch * problem.tokens - sequence.first_row;
    if (before + block.rows <= 0) {
      break;
    }
    const auto begin = static_cast<int>(max(before, int64_t{0}));
    const auto end = static_cast<int>(min(before + block.rows, sequence.length));
    if (begin < end) {
      body(sequence, index, begin, end);
    }
  }
}

struct RunOptions {
  bool overlaps_prior = false;
  int64_t most_blocks = INT32_MAX;  // for a kernel that loops over the rest
};

template <typename Pass>
Status launch_on_runs(void (*kernel)(Problem, Pass), const Problem& problem, const Pass& pass,
                      const Queue& queue, const RunOptions& options = {}) {
  const int64_t blocks = pass.runs.blocks();
  if (blocks > INT32_MAX) {
    return {DELTARULE_UNSUPPORTED, "layer: expected under 2^31 blocks of work, got more"};
  }
  const Grid grid{.blocks = dim3(static_cast<unsigned>(std::min(blocks, options.most_blocks))),
                  .threads = kLayerThreads,
                  .overlaps_prior = options.overlaps_prior};
  return blocks == 0 ? Status{} : launch(kernel, grid, queue, problem, pass);
}

}  // namespace deltarule::detail::gpu::backward
