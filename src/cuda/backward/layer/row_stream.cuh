// Reads a thread's quad of some tensors, a batch of tokens at a time, with zeros after the last.
#pragma once

#include "cuda/backward/layer/runs.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::backward {

// Into registers. A quad has kSpans parts, kWarpChannels apart.
template <Access kAccess, int kTensors, int kSpans = 1>
class RowStream {
 public:
  static constexpr int kRows = kSpans > 1 ? 1 : kTensors > 1 ? 2 : 4;

  __device__ __forceinline__ RowStream(const QuadCursor<kAccess> (&cursors)[kTensors], int tokens)
      : left_(tokens) {
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      cursors_[tensor] = cursors[tensor];
    }
  }

  __device__ __forceinline__ void next_batch() {
#pragma unroll
    for (int index = 0; index < kRows * kTensors; ++index) {
      const int row = index / kTensors;
      QuadCursor<kAccess>& cursor = cursors_[index % kTensors];
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        raw_[index % kTensors][row][span] = cursor.load(row < left_, span * kWarpChannels);
      }
      cursor.advance();
    }
    left_ -= kRows;
  }

  [[nodiscard]] __device__ __forceinline__ Four values(int tensor, int row, int span = 0) const {
    return raw_[tensor][row][span].values();
  }

 private:
  QuadCursor<kAccess> cursors_[kTensors];
  typename QuadCursor<kAccess>::Raw raw_[kTensors][kRows][kSpans];
  int left_;
};

// Through a ring in shared memory, so that the next batch is on its way and takes no registers.
// Two neighbouring lanes share a piece of each row: one copies the even rows, and one the odd.
template <int kTensors>
class RowStream<Access::kPieces, kTensors, 1> {
 public:
  static constexpr int kRows = 4;

  // The lanes of a warp that are still running must all do each of these.
  __device__ __forceinline__ RowStream(const QuadCursor<Access::kPieces> (&cursors)[kTensors],
                                       int tokens)
      : left_(cursors[0].is_empty() ? 0 : tokens - parity()) {
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      cursors_[tensor] = cursors[tensor];
      cursors_[tensor].advance(parity());
    }
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      fill(stage);
    }
  }

  RowStream(const RowStream&) = delete;
  RowStream& operator=(const RowStream&) = delete;
  __device__ __forceinline__ ~RowStream() {
    ptx::wait_copies<0>();
    __syncwarp();  // the ring is free for another
  }

  __device__ __forceinline__ void next_batch() {
    ptx::wait_copies<kStages - 2>();
    __syncwarp();  // the next batch is whole, and the last one has been read
    fill(stage_);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

  [[nodiscard]] __device__ __forceinline__ Four values(int tensor, int row, int = 0) const {
    const uint2 bits = ring()[stage_][tensor][row][thread_index()];
    const float2 low = unpack<Bf16>(bits.x);
    const float2 high = unpack<Bf16>(bits.y);
    return {{low.x, low.y, high.x, high.y}};
  }

 private:
  static constexpr int kStages = 2;  // more only scatter the accesses, and are slower
  using Stage = uint2[kTensors][kRows][kLayerThreads];

  static __device__ __forceinline__ Stage* ring() {
    __shared__ __align__(16) Stage stages[kStages];
    return stages;
  }
  static __device__ __forceinline__ int parity() { return thread_index() % 2; }

  __device__ __forceinline__ void fill(int stage) {
#pragma unroll
    for (int index = 0; index < kRows / 2 * kTensors; ++index) {
      const int row = index / kTensors * 2;
      QuadCursor<Access::kPieces>& cursor = cursors_[index % kTensors];
      ptx::copy_async_16(ptx::shared_address(
                             &ring()[stage][index % kTensors][row + parity()][thread_index() & ~1]),
                         cursor.data() - parity() * sizeof(uint2), row < left_ ? 16 : 0);
      cursor.advance(2);
    }
    ptx::commit_copies();
    left_ -= kRows;
  }

  QuadCursor<Access::kPieces> cursors_[kTensors];
  int left_;
  int stage_ = kStages - 1;
};

}  // namespace deltarule::detail::gpu::backward
