// The stages of a wgmma scan block. Each goes round from the loading warp to the state warps, to
// the storing warp, and back.
#pragma once

#include <cuda.h>

#include "cuda/prefill/two_pass/scan/slice.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

struct TensorMaps {
  CUtensorMap erasing_keys;
  CUtensorMap queries;
  CUtensorMap writing_keys;
  CUtensorMap values;
  CUtensorMap write_gates;
  CUtensorMap outputs;
};

// A chunk's rows, cut into panels of kPanelRowBytes a row. Row r keeps its 16-byte unit u at
// position u ^ (r % 8).
struct Panels {
  std::byte* data;

  template <typename Value>
  [[nodiscard]] __device__ __forceinline__ Value& at(unsigned row, unsigned byte) const {
    return *reinterpret_cast<Value*>(data + byte / kPanelRowBytes * kPanelBytes +
                                     row * kPanelRowBytes + (byte % kPanelRowBytes ^ row % 8 * 16));
  }
  // `row` is a multiple of 8.
  [[nodiscard]] __device__ __forceinline__ Panels from_row(int row) const {
    return {data + row * kPanelRowBytes};
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t address(int panel) const {
    return ptx::shared_address(data) + panel * kPanelBytes;
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Operand operand() const {
    return ptx::Operand::at(address(0));
  }
};

inline constexpr int kDepth = 16;  // of one wgmma

// Bytes to a step of a product that sums over keys, and of one that sums over tokens.
__device__ __forceinline__ constexpr uint32_t key_step(int step) {
  return step * kDepth / kPanelKeys * kPanelBytes + step * kDepth % kPanelKeys * 2;
}
__device__ __forceinline__ constexpr uint32_t token_step(int step, int panel) {
  return panel * kPanelBytes + step * kDepth * kPanelRowBytes;
}

// What the loading warp tells the others. The last note has no tokens.
struct alignas(16) Note {
  int64_t slot;      // that receives the state after this stage, or -1
  int32_t position;  // in the sequence
  int32_t tokens;
};

struct StageHead {
  Note note;
  ptx::Mbarrier loaded;
  ptx::Mbarrier computed;
  ptx::Mbarrier stored;
  Slice slice;  // here, so that the state warps need not keep it in registers
};
static_assert(sizeof(StageHead) <= kStageHeadBytes);

// A warp's place in the ring. The outputs take the values' place.
class RingStage {
 public:
  __device__ __forceinline__ explicit RingStage(const ScanShape& shape, int index = 0)
      : shape_(&shape), offset_(index * shape.stage.bytes) {}

  [[nodiscard]] __device__ __forceinline__ RingStage next() const {
    RingStage stage = *this;
    stage.offset_ += layout().bytes;
    if (stage.offset_ == shape_->shared_bytes) {
      stage.offset_ = 0;
      ++stage.phase_;
    }
    return stage;
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t phase() const { return phase_; }
  [[nodiscard]] __device__ __forceinline__ const StageLayout& layout() const {
    return shape_->stage;
  }
  [[nodiscard]] __device__ __forceinline__ StageHead& head() const {
    return *reinterpret_cast<StageHead*>(data());
  }
  [[nodiscard]] __device__ __forceinline__ ChunkRecord& record() const {
    return *reinterpret_cast<ChunkRecord*>(data() + kStageHeadBytes);
  }
  [[nodiscard]] __device__ __forceinline__ const float* decays() const {
    return reinterpret_cast<const float*>(&record() + 1);
  }
  [[nodiscard]] __device__ __forceinline__ Panels panels(int offset) const {
    return {data() + offset};
  }
  [[nodiscard]] __device__ __forceinline__ Panels values() const { return panels(layout().values); }
  [[nodiscard]] __device__ __forceinline__ Panels write_gates() const {
    return panels(layout().write_gates);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::byte* data() const {
    return ptx::dynamic_shared() + offset_;
  }

  const ScanShape* shape_;
  int offset_;
  uint32_t phase_ = 0;
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
