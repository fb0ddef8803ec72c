// What the tile scheduler tells the other roles about a chunk.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/views.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Up to 64 tokens of one item. An empty or skipped sequence is one chunk of no tokens.
struct alignas(8) Chunk {
  enum Flag : uint32_t {
    kNoMore = 1,
    kFirst = 2,
    kLast = 4,
    kFromBoundary = 8,     // start_slot is among the boundary states
    kBeforeWindow = 16,    // the next state that is saved starts the segment's window
    kSilent = 32,          // only advances the state
    kSaves = 64,           // a checkpoint or the item's end follows it
    kTokenLoop = 128,      // is outside the range of the chunked form, or empty
    kLoadsPartial = 256,   // its item's state comes from the worker before
    kStoresPartial = 512,  // and goes to the worker after
  };

  uint32_t flags;
  int32_t count;
  int32_t batch;
  int32_t row;
  int32_t head;
  int32_t key_head;  // these four spare every chunk the divisions
  int32_t decay_head;
  int32_t erase_head;
  int32_t write_head;
  int32_t column;      // the item's first value column
  int32_t start_slot;  // slots are -1 where there is none
  int32_t checkpoint_slot;
  int32_t end_slot;
  int32_t sequence;
  int32_t first_row;  // of the sequence
  int32_t window;     // its number, or -1 if the segment's summary is of all its tokens

  [[nodiscard]] __device__ __forceinline__ bool has(Flag flag) const { return (flags & flag) != 0; }

  // Of its first token, in the view's own head `view_head`.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const TokenView& view,
                                                          int view_head) const {
    return batch * view.batch_stride + row * view.token_stride + view_head * view.head_stride;
  }
  [[nodiscard]] __device__ __forceinline__ int4 box(int view_head, int channel = 0) const {
    return make_int4(channel, row, view_head, batch);
  }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
