// The kernel's compile-time shape, and the shared memory through which its roles pass chunks.
//
// A block's chunk number n uses stage n % kStages and notes n % kNotes. The stage's producer fills
// it (`loaded`), a preparing warpgroup solves it (`prepared`), and the state warpgroups run it
// (`consumed`), leaving the output where v was.
#pragma once

#include <type_traits>

#include "cuda/prefill/fused_sm90/channel_tiles.cuh"
#include "cuda/prefill/fused_sm90/prepare/inverse.cuh"
#include "cuda/prefill/fused_sm90/producer/staged_gates.cuh"
#include "cuda/prefill/fused_sm90/scheduler/tile_scheduler.cuh"
#include "cuda/prefill/fused_sm90/triangle.cuh"
#include "cuda/ptx/cluster_barrier.cuh"
#include "cuda/ptx/cluster_memory.cuh"
#include "cuda/ptx/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kBlockThreads = 4 * kGroupThreads;

// The named barriers after the warpgroups' own. The last is a pair, used in turn.
inline constexpr int kPreparersBarrier = 5;
inline constexpr int kStaggerBarriers = 6;

// What a block's state warpgroups hold.
enum class Holds : uint8_t {
  kHalfHead,
  kWholeHead,
  kNarrowHead,  // a whole head of at most 64 columns, in one warpgroup
  kSummary,     // half of N, and half of M: they share the preparing, and give no outputs
};

// Of a thread in each role. The four warpgroups have 512 between them.
struct Registers {
  int state;
  int prepare;
  int producer = 0;  // where that is a warpgroup of its own
};

constexpr Registers share_registers(Holds holds, bool channel_decay, bool layer) {
  if (channel_decay) {
    return holds == Holds::kSummary ? Registers{152, 104} : Registers{176, 112};
  }
  if (holds == Holds::kWholeHead) {
    return {192, 64};
  }
  if (holds == Holds::kSummary) {
    return {176, 80, 80};
  }
  return layer ? Registers{224, 104, 80} : Registers{240, 104, 64};
}

template <typename Types, Variant kGates, Holds kHolds, int kPanels, bool kHasLayer>
struct Shape {
  static constexpr bool kChannelDecay = kGates != Variant::kScalar;
  using Key = typename Types::Key;
  using Value = typename Types::Value;
  using Element = std::conditional_t<kChannelDecay, Bf16, Key>;  // of the products' operands
  static constexpr bool kMayNormalise = Types::kL2Norm != L2Norm::kNever;
  static constexpr bool kAlwaysNormalises = Types::kL2Norm == L2Norm::kAlways;
  static constexpr bool kChannelGates = kGates == Variant::kChannelGates;
  static constexpr int kKeyPanels = kPanels;  // that can hold anything but padding
  static constexpr int kSteps = kPanels * kPanelSteps;

  // Four warpgroups. With scalar gates two prepare each chunk, and any last one has a producer warp
  // for each stage. With per-channel gates each preparing warpgroup owns a stage and fills it.
  static constexpr bool kSummarises = kHolds == Holds::kSummary;
  static constexpr int kValueGroups = kHolds == Holds::kWholeHead ? 2 : 1;
  static constexpr int kStateGroups = kSummarises ? 2 : kValueGroups;
  static constexpr int kPrepareGroups = (kChannelDecay ? 3 : 2) - (kSummarises ? 1 : 0);
  static constexpr int kStages = kChannelDecay ? kPrepareGroups : kValueGroups == 2 ? 3 : 4;
  static constexpr int kSolutions = 2;
  // Without a producer warpgroup, a chunk has its notes long before it has a stage.
  static constexpr int kNotes = kValueGroups == 2 ? 8 : kStages;
  static constexpr int kStagedChunks = 4;                     // whose gates are on their way
  static constexpr int kFillers = kValueGroups == 2 ? 3 : 1;  // warps, of one stage

  // The two blocks of a head form a cluster, and share the preparing. Each loads one panel of the
  // key channels. With per-channel gates it prepares that panel for both; with scalar gates both
  // get both panels, and they prepare the chunks in turn.
  static constexpr int kHalves = kHolds == Holds::kHalfHead || kSummarises ? 1 : 2;  // in a block
  static constexpr int kClusterBlocks = 2 / kHalves;
  static constexpr bool kTakesTurns = kClusterBlocks > 1 && !kChannelDecay;
  static constexpr int kOwnPanels = kHalves == 2 ? kPanels : 1;
  __device__ __forceinline__ static int own_panel() {
    return kClusterBlocks > 1 ? ptx::cluster_rank() : 0;
  }
  static constexpr int kPreparers =
      kChannelDecay ? kBlocks : kPrepareGroups * kBlocks;  // warps, of one chunk
  // This block's state threads, and the other's state warps.
  static constexpr int kConsumers = kStateGroups * (kGroupThreads + 4 * (kClusterBlocks - 1));

  // The layer goes to whichever warps have time to spare. With scalar gates the producer convolves
  // v and the preparing warpgroups normalise; with per-channel gates those do both.
  static constexpr bool kLayer = kHasLayer;
  static constexpr bool kLayerInProducer = kLayer && !kChannelDecay;
  static_assert(!kLayer || kHalves == 1);

  static constexpr int kLaunchRegisters = 128;
  static constexpr Registers kRegisters = share_registers(kHolds, kChannelDecay, kLayer);

  // A waiter must have seen its stage's last phase.
  static_assert(kChannelDecay || kStages % kClusterBlocks == 0);
};

// Only blocks of half a head share a sequence's outputs.
template <typename Shape>
__device__ __forceinline__ bool is_silent(const Chunk& chunk) {
  return Shape::kSummarises || (Shape::kHalves == 1 && chunk.has(Chunk::kSilent));
}

// Whether this state warpgroup computes M: it starts from the identity, and its v is zero.
template <typename Shape>
__device__ __forceinline__ bool is_transition() {
  return Shape::kSummarises && ptx::thread_index() >= kGroupThreads;
}

// The warps that prepare one chunk.
template <typename Shape>
__device__ __forceinline__ void sync_preparers() {
  ptx::sync_threads(kPreparersBarrier, 32 * Shape::kPreparers);
}

// Every thread of the blocks that share a head.
template <typename Shape>
__device__ __forceinline__ void sync_head() {
  if constexpr (Shape::kClusterBlocks > 1) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
}

__device__ __forceinline__ ptx::RemoteBlock other_block() {
  return ptx::RemoteBlock(ptx::cluster_rank() ^ 1);
}

// G is the running log decay of a scalar gate, and r the reciprocal of a norm.
struct TokenScales {
  TokenVector key_scale;    // exp(G) r_k
  TokenVector query_scale;  // exp(G) r_q scale
};

struct EndDecay {
  TokenVector weight;  // exp(G_end - G) r_k beta
  float whole;         // exp(G_end), or negative to ask for the token loop
};

struct ScalarDecay {
  // Only the block that prepares the chunk needs these two.
  TokenVector sums;             // G
  TokenVector column_exponent;  // log2(r_k beta) - G, with G in base 2
  EndDecay end;
};

// The queries are further rows of the keys' matrix, so that one product can read both.
template <int kValuePanels>
struct ScalarTiles {
  enum Part { kKeys, kQueries, kParts };
  using Rows = Panels<kParts * kChunk>;

  ChunkPanel inputs[2][kParts];
  ChunkPanel values[kValuePanels];

  __device__ __forceinline__ Rows rows_from(Part part) { return {inputs[0][part].bytes}; }
};

template <typename Shape>
using Tiles =
    std::conditional_t<Shape::kChannelDecay, ChannelTiles, ScalarTiles<Shape::kValueGroups>>;

// U = T R and O += P U, with scalar gates. The readout holds -P.
struct Solution {
  Triangle update;
  Triangle readout;
};

// Per-channel gates have theirs among the tiles.
template <typename Shape>
using SolutionOf = std::conditional_t<Shape::kChannelDecay, uint4, Solution>;

template <typename Shape>
struct alignas(16) Notes {
  TokenScales scales;
  std::conditional_t<Shape::kChannelDecay, ChannelNotes, ScalarDecay> decay;
  Chunk chunk;
  TileScheduler<Shape::kHalves> scheduler;
  ptx::Mbarrier loaded;  // all but the values, which must wait for the last output to leave
  ptx::Mbarrier values_loaded;
  // The other block's part of the Gram matrices is here; with scalar gates, the keys' norms are.
  ptx::Mbarrier exchanged;
  ptx::Mbarrier prepared;
  ptx::Mbarrier consumed;
  // With scalar gates the norm has taken the outputs, and the next values may come. With
  // per-channel gates the other block's sums of their squares are here.
  ptx::Mbarrier normalised;
};

template <typename Shape>
struct Stage {
  Tiles<Shape>& tiles;
  SolutionOf<Shape>& solution;
  Notes<Shape>& notes;
  uint32_t phase;
  uint32_t number;

  __device__ __forceinline__ void request_token_loop() const {
    if constexpr (Shape::kChannelDecay) {
      atomicOr(&notes.chunk.flags, uint32_t{Chunk::kTokenLoop});
    } else {
      atomicExch(&notes.decay.end.whole, -1.0F);
    }
  }
  __device__ __forceinline__ void hand_over() const {
    ptx::fence_async_proxy();
    notes.prepared.arrive();
  }
  __device__ __forceinline__ void release() const {
    if constexpr (Shape::kLayerInProducer) {
      ptx::release_shared_to_cluster();
    }
    notes.consumed.arrive();
    if constexpr (Shape::kClusterBlocks > 1) {
      __syncwarp();
      if (ptx::elect_one()) {
        other_block().arrive(notes.consumed);
      }
    }
  }
};

template <typename Shape>
struct Pipeline {
  Tiles<Shape> tiles[Shape::kStages];
  SolutionOf<Shape> solutions[Shape::kSolutions];
  Notes<Shape> notes[Shape::kNotes];
  std::conditional_t<Shape::kChannelDecay, char, System> systems[Shape::kPrepareGroups];
  std::conditional_t<Shape::kValueGroups == 2, StagedGates, char>
      staged_gates[Shape::kStagedChunks];

  __device__ __forceinline__ Stage<Shape> stage(uint32_t number) {
    return {tiles[number % Shape::kStages], solutions[number % Shape::kSolutions],
            notes[number % Shape::kNotes], number / Shape::kNotes, number};
  }

  // Waits for the chunk `distance` before chunk `number`, if there is one.
  __device__ __forceinline__ void wait_consumed(uint32_t number, uint32_t distance) {
    if (number >= distance) {
      const Stage<Shape> earlier = stage(number - distance);
      earlier.notes.consumed.wait(earlier.phase);
    }
  }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
