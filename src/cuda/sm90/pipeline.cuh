// The kernel's compile-time shape, and the shared memory through which its roles pass chunks.
//
// A block's chunk number n uses stage n % kStages. The stage's feeder fills it (`loaded`), a
// preparing warpgroup solves it (`prepared`), and the state warpgroups run it (`consumed`), leaving
// the output where v was.
#pragma once

#include <type_traits>

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/inverse.cuh"
#include "cuda/sm90/triangle.cuh"
#include "cuda/sm90/walker.cuh"

namespace deltarule::detail::sm90 {

template <typename Input, Variant kGates, int kGroups>
struct Shape {
  using Element = Input;
  static constexpr bool kChannelDecay = kGates != Variant::kScalar;
  static constexpr bool kChannelGates = kGates == Variant::kChannelGates;

  // Four warpgroups. With scalar gates the last one only feeds, a warp for each stage; with
  // per-channel gates each preparing warpgroup owns a stage and feeds it.
  static constexpr int kThreads = 4 * kGroupThreads;
  static constexpr int kStateGroups = kGroups;
  static constexpr int kPrepareGroups = kChannelDecay ? 3 : 3 - kGroups;
  static constexpr int kStages = kPrepareGroups == 2 ? 4 : 3;
  static constexpr int kSolutions = 2;

  static constexpr int kLaunchRegisters = 128;
  static constexpr int kStateRegisters = kChannelDecay ? 200 : kGroups == 2 ? 192 : 224;
  static constexpr int kPrepareRegisters = kChannelDecay ? 104 : kGroups == 2 ? 88 : 112;
  static constexpr int kFeedRegisters = kGroups == 2 ? 40 : 64;

  static_assert(kStages % kPrepareGroups == 0, "a waiter must have seen its stage's last phase");
};

// Per token. G is the running log decay of a scalar gate, and r the reciprocal of a norm.
struct TokenScales {
  float beta[kChunk];
  float key_scale[kChunk];    // exp(G) r_k
  float query_scale[kChunk];  // exp(G) r_q scale
};

struct ScalarDecay {
  float log2_decay[kChunk];       // G, in base 2
  float column_exponent[kChunk];  // log2(r_k) - G
  float end_weight[kChunk];       // exp(G_end - G) r_k
};

// Per-channel decay is split into whole powers of two, which rescale bf16 exactly, and a rest.
struct ChannelDecay {
  union {
    float block_sums[kBlocks][kHeadDim];
    // -round(G) at the middle (2i) and the end (2i + 1) of block i, in 16 bits a channel. An entry
    // has the two pairs of channels that a thread holds in one fragment.
    uint2 depth[2 * kBlocks][kKeySteps][4];
  };
  float rest[kHeadDim];  // what the depth at the chunk's end leaves of its decay
};

template <int kValuePanels>
struct ScalarTiles {
  Panel keys[2];
  Panel queries[2];
  Panel values[kValuePanels];

  [[nodiscard]] __device__ __forceinline__ const Panel& erasing_keys() const { return keys[0]; }
};

// The keys that read the state carry another decay than those that write it. GDN-2's beta arrives
// in their place.
struct ChannelTiles {
  Panel keys[2];
  Panel queries[2];
  Panel erasers[2];
  Panel values[1];

  [[nodiscard]] __device__ __forceinline__ const Panel& erasing_keys() const { return erasers[0]; }
};

template <typename Shape>
using Tiles =
    std::conditional_t<Shape::kChannelDecay, ChannelTiles, ScalarTiles<Shape::kStateGroups>>;

// U = T R and O += P U.
struct Solution {
  Triangle update;
  Triangle readout;
};

template <typename Shape>
struct alignas(16) Notes {
  TokenScales scales;
  std::conditional_t<Shape::kChannelDecay, ChannelDecay, ScalarDecay> decay;
  Chunk chunk;
  Walker<Shape::kStateGroups> walker;
  uint32_t token_loop;  // the chunk is outside the range of the chunked form
  ptx::Mbarrier loaded;
  ptx::Mbarrier prepared;
  ptx::Mbarrier consumed;
};

template <typename Shape>
struct Stage {
  Tiles<Shape>& tiles;
  Solution& solution;
  Notes<Shape>& notes;
  uint32_t phase;

  __device__ __forceinline__ void request_token_loop() const { atomicOr(&notes.token_loop, 1U); }
  __device__ __forceinline__ void hand_over() const {
    ptx::fence_async_proxy();
    notes.prepared.arrive();
  }
};

template <typename Shape>
struct Pipeline {
  Tiles<Shape> tiles[Shape::kStages];
  Solution solutions[Shape::kSolutions];
  Notes<Shape> notes[Shape::kStages];
  // Per-channel stages leave no room, and borrow the solution's.
  std::conditional_t<Shape::kChannelDecay, char, System> systems[Shape::kPrepareGroups];

  __device__ __forceinline__ Stage<Shape> stage(uint32_t number) {
    const uint32_t index = number % Shape::kStages;
    return {tiles[index], solutions[number % Shape::kSolutions], notes[index],
            number / Shape::kStages};
  }

  // Waits for the chunk `distance` before chunk `number`, if there is one.
  __device__ __forceinline__ void wait_consumed(uint32_t number, uint32_t distance) {
    if (number >= distance) {
      const Stage<Shape> earlier = stage(number - distance);
      earlier.notes.consumed.wait(earlier.phase);
    }
  }
};

}  // namespace deltarule::detail::sm90
