// What both scan kernels share. They make two sequential passes over a sequence's chunks, side by
// side. With E = -b k exp(G), K = k exp(G_end - G) and Q = scale q exp(G):
//
//     states, first to last:    U  = T   (w v    + E S)     S  = exp(G_end) S  + K^T U
//     adjoints, last to first:  dR = T^T (P^T dO + K dS)    dS = exp(G_end) dS + E^T dR + Q^T dO
//
// Value channels are independent, so a warp keeps 16 of them, transposed, in its accumulators.
#pragma once

#include "cuda/backward/common/inverse.cuh"

namespace deltarule::detail::gpu::backward {

// A lane's part of a caller's state. What does not exist reads as zero and is not written.
struct StateStrip {
  std::byte* data;
  int64_t key_bytes, half_bytes;
  int keys, values;  // from the lane's first on
  int dtype;

  // Calls body(element, its address, whether it exists).
  template <typename Body>
  __device__ __forceinline__ void for_elements(int block, const Body& body) const {
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      const int key = block * kBlock + element % 2 + element / 4 * 8;
      const int half = element / 2 % 2;
      body(element, data + key * key_bytes + half * half_bytes, key < keys && 8 * half < values);
    }
  }

  template <typename Element>
  [[nodiscard]] __device__ __forceinline__ Block load(int block) const {
    using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t, uint16_t>;
    Block part;
    for_elements(block, [&](int element, const std::byte* address, bool exists) {
      const uint32_t bits = exists ? *reinterpret_cast<const Bits*>(address) : 0;
      part[element] = std::is_same_v<Element, Half>
                          ? unpack<Half>(bits).x
                          : __uint_as_float(bits << (32 - 8 * sizeof(Bits)));
    });
    return part;
  }

  template <typename Element>
  __device__ __forceinline__ void store(int block, const Block& part) const {
    for_elements(block, [&](int element, std::byte* address, bool exists) {
      const auto rounded = static_cast<Element>(part[element]);
      if (exists) {
        *reinterpret_cast<Element*>(address) = rounded;
      }
    });
  }
};

// What a block takes of the batch. With `warps` 0 it is a spare one that has nothing to do.
struct ScanShare {
  int place;  // in the order of the sequences
  int head, first_value, warps;
  bool adjoint;

  __device__ __forceinline__ explicit ScanShare(const Work& work) {
    const Plan& plan = work.plan;
    const unsigned own = blocks_of_sequence(work);
    const bool halves =
        plan.scan.halving_share > 0 && plan.sequence_order[work.problem.sequences] != 0;
    const bool is_half = halves && blockIdx.x < 2 * own;
    const unsigned block = halves && !is_half ? blockIdx.x - own : blockIdx.x;
    const unsigned slices = ceil_div(plan.value_blocks, plan.scan.warps) * (is_half ? 2 : 1);
    const unsigned sequence_head = block / slices / passes(plan);
    place = static_cast<int>(sequence_head / work.problem.value_heads);
    head = static_cast<int>(sequence_head % work.problem.value_heads);
    warps = place < work.problem.sequences ? plan.scan.warps / (is_half ? 2 : 1) : 0;
    first_value = static_cast<int>(block % slices) * warps * kBlock;
    adjoint = block / slices % passes(plan) == 0;
  }

  static unsigned block_count(const Work& work) {
    const int64_t spare = work.plan.scan.halving_share > 0 ? 1 : 0;
    return static_cast<unsigned>((work.problem.sequences + spare) * blocks_of_sequence(work));
  }

 private:
  DELTARULE_SHARED static unsigned passes(const Plan& plan) {
    return plan.states != nullptr ? 2 : 1;
  }
  DELTARULE_SHARED static unsigned blocks_of_sequence(const Work& work) {
    const Plan& plan = work.plan;
    return work.problem.value_heads * ceil_div(plan.value_blocks, plan.scan.warps) * passes(plan);
  }
};

// That share, with its sequence.
struct ScanPlace : ScanShare {
  const Work& work;
  Sequence sequence;
  int64_t slot_zero;
  int index, key_head, chunks;

  __device__ __forceinline__ ScanPlace(const Work& given, const ScanShare& share)
      : ScanShare(share), work(given) {
    const Plan& plan = work.plan;
    key_head = plan.per_channel ? head : work.problem.k.head_of(head);
    index = plan.sequence_order != nullptr ? plan.sequence_order[place] : place;
    sequence = resolve_sequence(work.problem, index);
    chunks = static_cast<int>(ceil_div<int64_t>(sequence.length, kChunk));
    slot_zero = first_slot(work, sequence, index);
  }

  [[nodiscard]] __device__ __forceinline__ int position_of(int step) const {
    return adjoint ? chunks - 1 - step : step;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t record_at(int step) const {
    return record_of(work, slot_zero + position_of(step), head);
  }
  [[nodiscard]] __device__ __forceinline__ Chunk chunk_of(int step) const {
    const int done = position_of(step) * kChunk;
    return {static_cast<int>(sequence.batch), static_cast<int>(sequence.first_row) + done,
            min(kChunk, static_cast<int>(sequence.length) - done)};
  }

  // Where a warp keeps the state with which it enters this step. Null if nobody will read it.
  [[nodiscard]] __device__ __forceinline__ std::byte* snapshot(int step, int warp) const {
    const Plan& plan = work.plan;
    const int position = position_of(step);
    const int inner = position & (plan.stretch_chunks - 1);
    const bool enters_stretch = step == 0 || inner == (adjoint ? plan.stretch_chunks - 1 : 0);
    const int value_block = first_value / kBlock + warp;
    if (plan.states == nullptr || !enters_stretch || value_block >= plan.value_blocks) {
      return nullptr;
    }
    const int64_t stretch = (slot_zero + position) >> (plan.stretch_chunks - 1);
    return (adjoint ? plan.adjoints : plan.states) +
           record_of(work, stretch, head) * plan.state_bytes() +
           value_block * plan.key_blocks * plan.planes * kBlockBytes;
  }

  [[nodiscard]] __device__ __forceinline__ StateStrip start(int warp) const {
    const StateView view = adjoint ? work.gradients.final_state : work.problem.initial_state;
    return strip(view, view.present() && !sequence.skipped, warp);
  }
  [[nodiscard]] __device__ __forceinline__ StateStrip end(int warp) const {
    return strip(work.gradients.initial_state, adjoint && work.gradients.initial_state.present(),
                 warp);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ StateStrip strip(const StateView& view, bool used,
                                                            int warp) const {
    const int value = first_value + warp * kBlock + own_row(0);
    const int bytes = element_bytes(view.dtype);
    const int64_t offset =
        view.offset(index, head) + own_column(0) * view.key_stride + value * view.value_stride;
    return {.data = static_cast<std::byte*>(view.data) + offset * bytes,
            .key_bytes = view.key_stride * bytes,
            .half_bytes = 8 * view.value_stride * bytes,
            .keys = work.problem.key_dim - own_column(0),
            .values = used ? work.problem.value_dim - value : 0,
            .dtype = view.dtype};
  }
};

// Runs sweep() between the load of a warp's state and its store. for_blocks(body) calls
// body(block, that part of the state).
template <typename ForBlocks, typename Sweep>
__device__ __forceinline__ void carry_state(const ScanPlace& at, int warp,
                                            const ForBlocks& for_blocks, const Sweep& sweep) {
  const StateStrip start = at.start(warp);
  with_element(start.dtype, [&]<typename Element>(Element) {
    for_blocks([&](int block, Block& part) { part = start.load<Element>(block); });
  });
  sweep();
  if (const StateStrip end = at.end(warp); end.values > 0) {
    with_element(end.dtype, [&]<typename Element>(Element) {
      for_blocks([&](int block, const Block& part) { end.store<Element>(block, part); });
    });
  }
}

// A chunk's records in shared memory. Every matrix here is transposed: its rows are the warp's
// value channels, and its columns the chunk's tokens.
template <int kPlanes, bool kAdjoint>
struct ChunkSolver {
  // Nothing erases what rounding adds to U, and the states' pass has the time to spare.
  static constexpr int kKnownPlanes = kAdjoint ? kPlanes : std::max(kPlanes, 2);

  Packed<kInversePlanes> inverse;
  Packed<kPlanes> attention;
  ScanScales& scales;

  // What the chunk itself brings: w v, or P^T dO. `direct` receives the factor of Q.
  template <typename Values>
  __device__ __forceinline__ void read_values(const Values& values, int warp,
                                              Block (&brought)[kChunkBlocks],
                                              Left<kPlanes> (&direct)[kChunkBlocks]) const {
#pragma unroll
    for (int token = 0; token < kChunkBlocks; ++token) {
      const Left<kPlanes> given = values.block(token, warp).transposed();
      const Block scaled =
          scale_columns(widen(given), (kAdjoint ? scales.query : scales.write) + token * kBlock);
      if constexpr (kAdjoint) {
        direct[token] = narrow<kPlanes>(scaled);
#pragma unroll
        for (int early = 0; early <= token; ++early) {
          add_product(brought[early], given, right(attention.block(token, early)));  // P^T dO
        }
      } else {
        brought[token] = scaled;
      }
    }
  }

  // `stored` is the state's product with the keys, before their scales.
  __device__ __forceinline__ void solve(const Block (&brought)[kChunkBlocks],
                                        const Accumulator<kChunk>& stored,
                                        Block (&solved)[kChunkBlocks]) const {
#pragma unroll
    for (int from = 0; from < kChunkBlocks; ++from) {
      const float* factors = (kAdjoint ? scales.key : scales.erase) + from * kBlock;
      const Left<kKnownPlanes> known =
          narrow<kKnownPlanes>(scale_columns(stored.block(from), factors) + brought[from]);
#pragma unroll
      for (int to = 0; to < kChunkBlocks; ++to) {
        if (kAdjoint && to <= from) {
          add_product(solved[to], known, right(inverse.block(from, to)));  // dR = T^T known
        } else if (!kAdjoint && to >= from) {
          add_product(solved[to], known,
                      right(inverse.block(to, from).transposed()));  // U = T known
        }
      }
    }
  }

  // The factor of the keys in the state's update.
  [[nodiscard]] __device__ __forceinline__ Left<kPlanes> update(const Block& solved,
                                                                int token) const {
    return narrow<kPlanes>(
        scale_columns(solved, (kAdjoint ? scales.erase : scales.key) + token * kBlock));
  }
};

}  // namespace deltarule::detail::gpu::backward
