// A block's part of the state while it rests in shared memory, in the caller's layout: the one form
// that meets global memory, the registers and the token loop.
#pragma once

#include "cuda/prefill/two_pass/rows.cuh"
#include "cuda/prefill/two_pass/scan/slice.cuh"
#include "cuda/tile/state_format.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

class RestingState {
 public:
  __device__ __forceinline__ RestingState(const Problem& problem, const ScanShape& shape)
      : key_major_(problem.state_layout == DELTARULE_STATE_KV),
        rows_(key_major_ ? shape.keys() : shape.columns()),
        width_(ptx::opaque(key_major_ ? shape.columns() : shape.keys())) {}

  struct Steps {
    int key;
    int column;
  };

  [[nodiscard]] __device__ __forceinline__ Steps steps() const {
    return key_major_ ? Steps{pitch(), 1} : Steps{1, pitch()};
  }

  [[nodiscard]] __device__ __forceinline__ float& at(int key, int column) const {
    return data()[key * steps().key + column * steps().column];
  }

  // Room for kTokenVectors vectors over the keys.
  [[nodiscard]] __device__ __forceinline__ float* beside() const {
    return data() + rows_ * pitch();
  }

  // Slot -1 is the zero state.
  __device__ __forceinline__ void load(const Problem& problem, const StateView& view,
                                       const Slice& slice, int64_t slot) const {
    const Stored stored = locate(problem, view, slice, slot);
    if (slot < 0 || view.dtype == DELTARULE_F32) {
#pragma unroll 1
      for (int row = kBandRows * warp_index(); row < rows_; row += kBandRows * warp_count()) {
        load_rows<kBandRows>(tile().from_row(row), stored.rows.from_row(row), stored.count - row);
      }
      ptx::commit_copies();
      ptx::wait_copies<0>();
    } else {
#pragma unroll 8
      for (int index = thread_index(); index < rows_ * width_; index += thread_count()) {
        const int row = index / width_;
        const int column = index % width_;
        const bool present = row < stored.count && column < stored.elements;
        data()[row * pitch() + column] =
            present ? load_element(stored.rows.row(row), view.dtype, column) : 0.0F;
      }
    }
    __syncthreads();  // all of it has arrived
  }

  // The slice's part of [0, I], from which a summary starts.
  __device__ __forceinline__ void start_summary(const Problem& problem, const Slice& slice) const {
    const int column = 4 * lane_index();  // no block has more than a warp's
    const int first_key = slice.first_column + column - transition_column(problem);
#pragma unroll 1
    for (int key = warp_index(); key < rows_ && column < width_; key += warp_count()) {
      const auto entry = [&](int index) {
        return key == first_key + index && key < problem.key_dim ? 1.0F : 0.0F;
      };
      reinterpret_cast<float4&>(at(key, column)) = {entry(0), entry(1), entry(2), entry(3)};
    }
    __syncthreads();  // all of it is written
  }

  __device__ __forceinline__ void store(const Problem& problem, const StateView& view,
                                        const Slice& slice, int64_t slot) const {
    const Stored stored = locate(problem, view, slice, slot);
    if (view.dtype == DELTARULE_F32) {
#pragma unroll 1
      for (int row = kBandRows * warp_index(); row < stored.count;
           row += kBandRows * warp_count()) {
        store_rows<kBandRows>(tile().from_row(row), stored.rows.from_row(row), stored.count - row);
      }
      return;
    }
    const StateFormat format(view);
#pragma unroll 1
    for (int row = warp_index(); row < stored.count; row += warp_count()) {
#pragma unroll 2
      for (int column = lane_index(); column < stored.elements; column += 32) {
        store_element(stored.rows.row(row), view.dtype, column,
                      format.rounded(data()[row * pitch() + column]));
      }
    }
  }

 private:
  struct Stored {
    Rows rows;
    int count = 0;
    int elements = 0;
  };

  static __device__ __forceinline__ float* data() {
    return reinterpret_cast<float*>(ptx::dynamic_shared());
  }

  [[nodiscard]] __device__ __forceinline__ Tile tile() const {
    return {ptx::dynamic_shared(), width_ * static_cast<int>(sizeof(float))};
  }

  [[nodiscard]] __device__ __forceinline__ int pitch() const {
    return tile().pitch() / static_cast<int>(sizeof(float));
  }

  [[nodiscard]] __device__ __forceinline__ Stored locate(const Problem& problem,
                                                         const StateView& view, const Slice& slice,
                                                         int64_t slot) const {
    if (slot < 0) {
      return {};
    }
    const int bytes = element_bytes(view.dtype);
    const int elements = key_major_ ? slice.columns : problem.key_dim;
    const int64_t offset = view.offset(slot, slice.head) + slice.first_column * view.value_stride;
    return {{static_cast<std::byte*>(view.data) + offset * bytes,
             (key_major_ ? view.key_stride : view.value_stride) * bytes, elements * bytes},
            key_major_ ? problem.key_dim : slice.columns,
            elements};
  }

  bool key_major_;
  int rows_;
  int width_;
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
