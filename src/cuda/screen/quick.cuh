// Clears the commonest batch in a few instructions: decodes in place, each in a slot of its own.
#pragma once

#include <cstdint>

#include "cuda/screen/clashes.cuh"

namespace deltarule::detail::gpu {

// A warp's loads return in order, so a block makes this before it asks for its state.
class QuickScreen {
 public:
  __device__ __forceinline__ QuickScreen(const Problem& problem, bool applies)
      : problem_(problem), applies_(applies) {
    load(static_cast<int>(threadIdx.x));
  }

  // By the whole block: whether sequence `index` is sound, is that token of a packed batch, and has
  // `slot`. False proves nothing.
  __device__ __forceinline__ bool clears(int index, int slot) {
    if (!applies_) {
      return false;
    }
    bool doubts = slot < 0;
#pragma unroll 1
    for (auto entry = static_cast<int>(threadIdx.x);;) {
      doubts |= has_row(entry) && entry <= index + 1 && !row_.is(entry);
      doubts |= has_slot(entry) && (entry == index ? !slot_.is(slot) : slot_.low == slot);
      entry += static_cast<int>(blockDim.x);
      if (__builtin_expect(entry > problem_.sequences, 1)) {
        return __syncthreads_or(static_cast<int>(doubts)) == 0;
      }
      load(entry);
    }
  }

 private:
  struct Words {
    int low = 0;
    int high = 0;

    __device__ __forceinline__ void load(const IndexView& view, int entry) {
      const int* words = low_word(view, entry);
      low = words[0];
      if (view.dtype == DELTARULE_I64) {
        high = words[1];
      }
    }
    [[nodiscard]] __device__ __forceinline__ bool is(int value) const {
      return low == value && high == 0;
    }
  };

  [[nodiscard]] __device__ __forceinline__ bool has_row(int entry) const {
    return problem_.cu_seqlens.present() && entry <= problem_.sequences;
  }
  [[nodiscard]] __device__ __forceinline__ bool has_slot(int entry) const {
    return problem_.read_slots.present() && entry < problem_.sequences;
  }
  __device__ __forceinline__ void load(int entry) {
    if (applies_ && has_row(entry)) {
      row_.load(problem_.cu_seqlens, entry);
    }
    if (applies_ && has_slot(entry)) {
      slot_.load(problem_.read_slots, entry);
    }
  }

  const Problem& problem_;
  bool applies_;
  Words row_, slot_;
};

}  // namespace deltarule::detail::gpu
