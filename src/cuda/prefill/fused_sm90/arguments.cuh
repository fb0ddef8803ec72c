// What the host hands to the Hopper kernels, and their launchers.
#pragma once

#include <cuda.h>

#include "core/divisor.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Boxes of 64 tokens by 64 channels, at (channel, token, head, batch).
struct TensorMaps {
  CUtensorMap q, k, v;
  CUtensorMap out;           // or the saved values of a layer, whose norm stores the output itself
  CUtensorMap erase, write;  // GDN-2's beta and w
  CUtensorMap gates;         // per channel, in boxes of 128 bytes
  CUtensorMap norm_gate;
};

// The work in order, as the scheduling kernel writes it. Null: one segment for each sequence.
struct Schedule {
  Counts* counts = nullptr;
  Segment* segments = nullptr;
  Segment* summaries = nullptr;
  Split* splits = nullptr;
  RangeStart* ranges = nullptr;  // of each worker, and then the work list's end
  PartialState* partials = nullptr;
  Window* windows = nullptr;  // of each boundary's segment and each head, if the plan has them
  int32_t* doubts = nullptr;  // of each sequence: not zero if a window failed its check
  // A segment maps S to M S + N. Slots 2b and 2b + 1 hold N and M of the segment that ends at
  // boundary b. The first then becomes the state there.
  StateView boundaries;
};

enum class Pass : uint8_t {
  kOutputs,
  kSummaries,  // M and N of every segment that another follows
  kReruns,     // the outputs of every sequence that is in doubt, in one piece
};

// From an item's number to its place. A producer warp works this out on the chunks' critical path.
struct Numbering {
  Divisor column_parts[2];  // these two for blocks of half a head, and of a whole one
  Divisor worker_blocks[2];
  Divisor heads;
  HeadMap key_head, decay_head, erase_head, write_head;
};

// On which a launch runs. Where the scheduler chooses the shape of block, both are launched.
enum class Condition : uint8_t {
  kNone,
  kUnlikelyShape,  // it is chosen. This comes first, so that it is out of the way early
  kLikelyShape,
  kDoubts,  // a window failed its check
};

struct Arguments {
  TensorMaps maps;
  Problem problem;
  Schedule schedule;
  Numbering numbering;
  FusedLayer layer;
  int32_t* splits = nullptr;  // as in deltarule_trace
  float scale = 1;            // the problem's, since converting a double is slow
  float scale_exponent = 0;   // its logarithm, in base 2
  Pass pass = Pass::kOutputs;
  Condition condition = Condition::kNone;
  int32_t halves = 1;            // of a head, in each block that gives outputs
  uint32_t state_run_bytes = 0;  // that each of them prefetches; 0 if the states are not dense
  bool overlaps_prior = true;    // this and the next as in Plan
  float lead_share = 0;
  bool starts_from_copy = false;          // sequence s starts from boundary slot s
  TokenView saved_values, saved_outputs;  // as in Saves
};

__device__ __forceinline__ void trace_split(const Arguments& arguments, deltarule_split split,
                                            bool happens) {
  if (arguments.splits != nullptr && happens) {
    atomicOr(arguments.splits, split);
  }
}

// Whether a kernel applies the L2 norm. It is 2% faster if it knows.
enum class L2Norm : uint8_t { kIfAsked, kNever, kAlways };

// The types of q and k, and of v and the output.
template <typename Keys, typename Values = Keys, L2Norm kNorm = L2Norm::kIfAsked>
struct Inputs {
  using Key = Keys;
  using Value = Values;
  static constexpr L2Norm kL2Norm = kNorm;
};
// As the convolution of a bf16 layer leaves them.
using UnitKeys = Inputs<Half, Bf16, L2Norm::kNever>;
template <L2Norm kNorm>
using Bf16With = Inputs<Bf16, Bf16, kNorm>;

template <typename Types, Variant kVariant, int kKeyPanels = 2, bool kLayer = false>
Status launch_pass(const Arguments& arguments, int blocks, const Queue& queue);

// Also screens the batch, unless `table` is null.
Status launch_schedule_batch(const Arguments& arguments, const CostModel& model,
                             SequenceEntry* table, const Queue& queue);
Status launch_find_windows(const Arguments& arguments, const CostModel& model, const Queue& queue);
Status launch_copy_initial_states(const Arguments& arguments, const Queue& queue);
Status launch_chain_segments(const Arguments& arguments, const CostModel& model,
                             const Queue& queue);

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
