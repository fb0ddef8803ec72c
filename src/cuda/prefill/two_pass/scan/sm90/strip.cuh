// A warp's strip of the state as wgmma accumulators, laid out as in sm80/strip.cuh: its moves to
// and from global memory, and the recurrence as written.
#pragma once

#include "cuda/prefill/two_pass/scan/sm90/pipeline.cuh"
#include "cuda/prefill/two_pass/scan/token_channels.cuh"
#include "cuda/tile/state_format.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

// Entry i of tile t is key 8 t + 2 quad_lane() + i % 2 of this lane's value column i / 2.
template <int kPanels>
struct HeldState : Accumulator<kPanels * kPanelKeys> {
  static constexpr int kTiles = kPanels * kPanelKeys / 8;
};

// A lane's tiles in global memory. Each is two keys by two columns, so two pairs in either layout.
class StoredTiles {
 public:
  // `column` is this lane's first in the slice. Slot -1 has no tiles.
  __device__ __forceinline__ StoredTiles(const Problem& problem, const StateView& view,
                                         const Slice& slice, int column, int64_t slot)
      : key_major_(problem.state_layout == DELTARULE_STATE_KV),
        count_(slot >= 0 && column < slice.columns ? problem.key_dim / 8 : 0) {
    const int bytes = element_bytes(view.dtype);
    first_ = static_cast<std::byte*>(view.data) +
             bytes * (view.offset(slot, slice.head) + 2 * quad_lane() * view.key_stride +
                      (slice.first_column + column) * view.value_stride);
    tile_step_ = 8 * bytes * view.key_stride;
    pair_step_ = bytes * (key_major_ ? view.key_stride : view.value_stride);
  }

  template <typename Stored, int kPanels>
  __device__ __forceinline__ void load(HeldState<kPanels>& state, int dtype) const {
    PairIn<Stored> pairs[HeldState<kPanels>::kTiles][2] = {};
    const std::byte* from = first_;
#pragma unroll
    for (int index = 0; index < state.kTiles; ++index, from += tile_step_) {
      if (index < count_) {
        pairs[index][0] = *reinterpret_cast<const PairIn<Stored>*>(from);
        pairs[index][1] = *reinterpret_cast<const PairIn<Stored>*>(from + pair_step_);
      }
    }
#pragma unroll
    for (int index = 0; index < state.kTiles; ++index) {
      const float2 first = widen_state<Stored>(pairs[index][0], dtype);
      const float2 second = widen_state<Stored>(pairs[index][1], dtype);
      float* tile = state.half_block(index);
      tile[0] = apart(first.x);
      tile[1] = key_major_ ? second.x : first.y;
      tile[2] = key_major_ ? first.y : second.x;
      tile[3] = apart(second.y);
    }
  }

  template <typename Stored, int kPanels>
  __device__ __forceinline__ void store(HeldState<kPanels>& state,
                                        const StateFormat& format) const {
    std::byte* to = first_;
#pragma unroll
    for (int index = 0; index < state.kTiles; ++index, to += tile_step_) {
      const float* tile = state.half_block(index);
      const auto first = format.pair<Stored>(apart(tile[0]), key_major_ ? tile[2] : tile[1]);
      const auto second = format.pair<Stored>(key_major_ ? tile[1] : tile[2], apart(tile[3]));
      if (index < count_) {
        *reinterpret_cast<PairIn<Stored>*>(to) = first;
        *reinterpret_cast<PairIn<Stored>*>(to + pair_step_) = second;
      }
    }
  }

 private:
  // A copy that ptxas cannot elide. It would keep the entry in the register pair of its load or
  // store, and move it to and from the accumulators in every chunk.
  [[nodiscard]] __device__ __forceinline__ float apart(float entry) const {
    return entry * static_cast<float>(min(count_, 1));
  }

  bool key_major_;
  int count_;
  std::byte* first_;
  int64_t tile_step_;
  int64_t pair_step_;
};

// Takes a chunk that has a positive log decay, or in which the state limit may act. No warp needs
// the stage's keys and queries then, so each keeps its token's channels there.
template <typename Element, int kPanels>
__device__ __forceinline__ void step_tokens(const Problem& problem, const RingStage& stage,
                                            int column, HeldState<kPanels>& state) {
  constexpr int kKeys = kPanels * kPanelKeys;
  static_assert(kMostGroups * kGroupStrips * kKeys * sizeof(TokenChannel) <=
                2 * kPanels * kPanelBytes);
  auto* channels = reinterpret_cast<TokenChannel*>(stage.panels(stage.layout().erasing_keys).data) +
                   column / kStripColumns * kKeys;
  const TokenChannel* own = channels + 2 * quad_lane();
  const Note& note = stage.head().note;
  const Slice& slice = stage.head().slice;
#pragma unroll 1
  for (int token = 0; token < note.tokens; ++token) {
    const int position = note.position + token;
    fill_channels(problem, slice, position, channels, lane_index(), 32, kKeys);
    __syncwarp();
    const float written = written_value(problem, slice, position, column + quad_lane() % 2);
    float updates[2] = {quad_lane() == 0 ? written : 0.0F, quad_lane() == 1 ? written : 0.0F};
#pragma unroll
    for (int index = 0; index < state.kEntries; ++index) {
      const TokenChannel& channel = own[index / 4 * 8 + index % 2];
      updates[index % 4 / 2] -= channel.erasing_key * (state[index] *= channel.decay);
    }
    updates[0] = quad_sum(updates[0]);
    updates[1] = quad_sum(updates[1]);
    float outputs[2] = {};
#pragma unroll
    for (int index = 0; index < state.kEntries; ++index) {
      const TokenChannel& channel = own[index / 4 * 8 + index % 2];
      float& entry = state[index];
      entry += channel.key * updates[index % 4 / 2];
      outputs[index % 4 / 2] += channel.query * entry;
      if constexpr (kIsFloat<Element>) {
        entry = clamped(problem, entry);
      }
    }
    const float2 sums = {quad_sum(outputs[0]), quad_sum(outputs[1])};
    if (quad_lane() == 0) {
      with_stored_type<Element>(problem.out, [&]<typename Stored>(Stored) {
        stage.values().at<PairIn<Stored>>(token, column * sizeof(Stored)) =
            narrow_pair<Stored>(sums.x, sums.y);
      });
    }
    __syncwarp();
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
