// What enters and leaves Hopper's kernel for per-channel gates. Its unit of work is one chunk of
// one head. These steps take whole rows or columns of the caller's tensors, in short loops.
#pragma once

#include "cuda/backward/common/moves.cuh"
#include "cuda/backward/sm90/channel_subchunks.cuh"
#include "cuda/ops/gate_gradients.cuh"
#include "cuda/ptx/copy.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

inline constexpr int kChannelThreads = 2 * kGroupThreads;
inline constexpr int kParkedEntries = TokenSums::kEntries / 2;
inline constexpr int kHalfChunk = kChunk / 2;

// In the order of ChannelMemory's tiles.
struct ChannelMaps {
  RowMap keys[3];  // q, k and b
  RowMap rows[3];  // dO, dv and U
};

struct TileMemory {
  Panel<kChunk> panels[kTileChannels / kPanelColumns];

  __device__ __forceinline__ ChunkTile tile() { return {panels[0].matrix()}; }
  [[nodiscard]] __device__ __forceinline__ const std::byte* piece(int row, int index) const {
    return panels[0].bytes + index / 8 * kPanelBytes + swizzled(row, (index & 7) * 16);
  }
};

struct ChannelMemory {
  TileMemory query, key, beta;  // and then their gradients
  TileMemory d_out, d_value, update;
  std::byte state[kTileStateBytes];
  std::byte adjoint[kTileStateBytes];
  std::byte pairs[2][triangle_bytes(1)];  // dO U^T and dv U^T, strictly below the diagonal
  // The log2 decay from its subchunk's start, and then the gradient of the running log decay. The
  // spare columns keep a warp's accumulators clear of bank conflicts.
  float decays[kChunk][kTileChannels + 4];
  float query_norm[kChunk];
  float key_norm[kChunk];
  float own_attention[kChunk];
  float after_half[2]
                  [kTileChannels];   // what each gate's gradient owes to the tokens after its half
  float2 along[2][kChannelThreads];  // for q and k: each warp's part of x . dx, for each token
  float parked[kParkedEntries][kChannelThreads];  // of dq, for want of registers
  ptx::Mbarrier keys_full, rows_full;
};
static_assert(sizeof(ChannelMemory) <= kHopperSharedBytes);

struct ChannelUnit {
  uint32_t record;
  int head;
  Chunk chunk;  // without rows if there is no such unit

  // This block's first from `start` on.
  __device__ __forceinline__ ChannelUnit(const Work& work, uint32_t start)
      : record(start), head(0) {
    const auto heads = static_cast<uint32_t>(work.problem.value_heads);
#pragma unroll 1
    for (; record < static_cast<uint32_t>(work.plan.chunk_slots) * heads; record += gridDim.x) {
      chunk = find_chunk(work, static_cast<int>(record / heads));
      head = static_cast<int>(record % heads);
      if (chunk.rows != 0) {
        break;
      }
    }
  }

  // Every tensor has a row for each head.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const TokenView& view, int row) const {
    return chunk.batch * view.batch_stride + (chunk.first_row + row) * view.token_stride +
           head * view.head_stride;
  }

  // Calls copy(map, coordinates, address) for each box of `count` tiles from `first` on.
  template <typename Copy>
  __device__ __forceinline__ void for_boxes(const Work& work, const RowMap* maps,
                                            const TileMemory& first, int count,
                                            const Copy& copy) const {
#pragma unroll 1
    for (int panel = 0; panel < 2 * count; ++panel) {
      maps[panel / 2].for_boxes(RowMap::box(work, chunk, head, panel % 2 * kPanelColumns),
                                first.panels[0].address() + panel * kPanelBytes, copy);
    }
  }
};

// By one thread.
__device__ __forceinline__ void load_rows(const ChannelMaps& maps, const Work& work,
                                          const ChannelUnit& unit, int key_tiles,
                                          ChannelMemory& memory) {
  ptx::Mbarrier& full = memory.rows_full;
  const int64_t offset = int64_t{unit.record} * kTileStateBytes;
  full.expect_bytes(3 * kTileBytes + 2 * kTileStateBytes);
  ptx::load_bytes(memory.state, work.plan.states + offset, kTileStateBytes, full);
  ptx::load_bytes(memory.adjoint, work.plan.adjoints + offset, kTileStateBytes, full);
  unit.for_boxes(work, maps.rows, memory.d_out, 3,
                 [&](const CUtensorMap& map, int4 at, uint32_t address) {
                   ptx::load_box(address, map, at, full);
                 });
  full.arrive();
  unit.for_boxes(work, maps.keys, memory.query, key_tiles,
                 [](const CUtensorMap& map, int4 at, uint32_t) { ptx::prefetch_box(map, at); });
}

__device__ __forceinline__ void load_keys(const ChannelMaps& maps, const Work& work,
                                          const ChannelUnit& unit, int key_tiles,
                                          ChannelMemory& memory) {
  ptx::Mbarrier& full = memory.keys_full;
  constexpr int kNormBytes = sizeof(memory.query_norm) + sizeof(memory.key_norm);
  full.expect_bytes(key_tiles * kTileBytes + kNormBytes);
  ptx::load_bytes(memory.query_norm, work.plan.gates[unit.record].query_norm, kNormBytes, full);
  unit.for_boxes(work, maps.keys, memory.query, key_tiles,
                 [&](const CUtensorMap& map, int4 at, uint32_t address) {
                   ptx::load_box(address, map, at, full);
                 });
  full.arrive();
}

// A thread takes one channel of the gate, over half of the chunk.
template <typename Gate>
class GateColumn {
 public:
  __device__ __forceinline__ GateColumn(const Work& work, const ChannelUnit& unit)
      : work_(work),
        unit_(unit),
        rows_(unit.chunk.rows - first_token()),
        gate_(work.problem, unit.head, channel()) {}

  static __device__ __forceinline__ void prefetch(const Work& work, const ChannelUnit& unit) {
    constexpr int kLineChannels = 128 / sizeof(Gate);
    const int row = thread_index() / 4;
    if (const int first = thread_index() % 4 * kLineChannels;
        row < unit.chunk.rows && first < kTileChannels) {
      ptx::prefetch_l2(static_cast<const Gate*>(work.problem.g.data) +
                       unit.offset(work.problem.g, row) + first);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void load(int first, Gate (&raw)[kCount]) const {
    const Gate* gate = at(work_.problem.g, first);
#pragma unroll
    for (int index = 0; index < kCount; ++index, gate += work_.problem.g.token_stride) {
      raw[index] = first + index < rows_ ? *gate : Gate{};
    }
  }

  __device__ __forceinline__ void share_decays(const Gate (&raw)[kHalfChunk],
                                               ChannelMemory& memory) {
#pragma unroll
    for (int token = 0; token < kHalfChunk; ++token) {
      decay(memory, token) = static_cast<float>(raw[token]);
    }
#pragma unroll 1
    for (int first = 0; first < kHalfChunk; first += kSubchunk) {
      float gates[kSubchunk];
#pragma unroll
      for (int index = 0; index < kSubchunk; ++index) {
        gates[index] = decay(memory, first + index);
      }
      activate([&](int index, const auto& activation) {
        const float g = activation(gate_, gates[index]).log_decay;
        gates[index] = first + index < rows_ ? g : 0.0F;
      });
      float sum = 0;
#pragma unroll
      for (int index = 0; index < kSubchunk; ++index) {
        const float g = gates[index];
        negligible_ = negligible_ << 1U | (g < kNegligibleLogDecay ? 1U : 0U);
        sum += kLog2E * g < kStrongestLog2Decay ? kStrongestLog2Decay : kLog2E * g;
        decay(memory, first + index) = sum;
      }
    }
  }

  // Again, so that they need no registers in between.
  __device__ __forceinline__ void read_parameters() {
    gate_ = {work_.problem, unit_.head, channel()};
  }

  // The activation's slopes need the raw gates again. Each subchunk's are loaded a step early.
  __device__ __forceinline__ void reload(int first = kHalfChunk - kSubchunk) {
    if (first >= 0 && !is_plain_gate(work_.problem)) {
      load(first, reloaded_);
    }
  }

  // After reload().
  __device__ __forceinline__ void write_gradient(ChannelMemory& memory) {
    const TokenView& gradient = work_.gradients.g;
    const int stored_rows = gradient.present() ? rows_ : 0;
    float d_log_decay = memory.after_half[thread_index() / kTileChannels][channel()];
    float d_bias = 0;
    float d_rate = 0;
#pragma unroll 1
    for (int first = kHalfChunk - kSubchunk; first >= 0; first -= kSubchunk) {
      float sums[kSubchunk], raw[kSubchunk];
#pragma unroll
      for (int index = kSubchunk - 1; index >= 0; --index, negligible_ >>= 1U) {
        d_log_decay += decay(memory, first + index);
        sums[index] = (negligible_ & 1U) != 0 || first + index >= rows_ ? 0.0F : d_log_decay;
        raw[index] = static_cast<float>(reloaded_[index]);
      }
      reload(first - kSubchunk);
      activate([&](int index, const auto& activation) {
        const DecayGate::Slopes slopes = activation(gate_, raw[index]).slopes;
        d_rate += sums[index] * slopes.by_a_log;
        d_bias += sums[index] *= slopes.by_gate;
      });
      Gate* place = at(gradient, first);
#pragma unroll
      for (int index = 0; index < kSubchunk; ++index, place += gradient.token_stride) {
        if (first + index < stored_rows) {
          *place = static_cast<Gate>(sums[index]);
        }
      }
    }
    if (work_.plan.parameter_parts != 0) {
      const int64_t part = int64_t{unit_.record} * kChannelThreads + thread_index();
      work_.plan.d_dt_bias[part] = d_bias;
      work_.plan.d_a_log[part] = d_rate;
    }
  }

 private:
  // Calls body(index, activation) for each token of a subchunk, unless the gate is plain.
  template <typename Body>
  __device__ __forceinline__ void activate(const Body& body) const {
    if (!is_plain_gate(work_.problem)) {
      with_quick_activation(work_.problem, [&](const auto& activation) {
#pragma unroll
        for (int index = 0; index < kSubchunk; ++index) {
          body(index, activation);
        }
      });
    }
  }

  static __device__ __forceinline__ int channel() { return thread_index() % kTileChannels; }
  static __device__ __forceinline__ int first_token() {
    return thread_index() / kTileChannels * kHalfChunk;
  }
  static __device__ __forceinline__ float& decay(ChannelMemory& memory, int token) {
    return memory.decays[first_token() + token][channel()];
  }
  [[nodiscard]] __device__ __forceinline__ Gate* at(const TokenView& view, int token) const {
    return static_cast<Gate*>(view.data) + unit_.offset(view, first_token() + token) + channel();
  }

  const Work& work_;
  const ChannelUnit& unit_;
  int rows_;
  DecayGate gate_;
  Gate reloaded_[kSubchunk] = {};
  uint32_t negligible_ = 0;  // a bit for each token, the last one lowest
};

// Stores dq, dk and db, sixteen lanes to a row.
__device__ __forceinline__ void write_key_gradients(const Work& work, const ChannelUnit& unit,
                                                    int key_tiles, const ChannelMemory& memory) {
  constexpr int kRowPieces = kTileChannels / kPiece;
  constexpr int kRounds = kChunk * kRowPieces / kChannelThreads;
  const int piece = thread_index() % kRowPieces;
  const auto row_of = [](int round) {
    return round * (kChunk / kRounds) + thread_index() / kRowPieces;
  };
  const auto at = [&](const TokenView& view, int round) {
    return reinterpret_cast<uint4*>(static_cast<Bf16*>(view.data) +
                                    unit.offset(view, row_of(round))) +
           piece;
  };
#pragma unroll 1
  for (int tile = 0; tile < key_tiles; ++tile) {
    const Gradients& gradients = work.gradients;
    const TokenView& gradient = tile == 0 ? gradients.q : tile == 1 ? gradients.k : gradients.beta;
    uint4 results[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      results[round] =
          *reinterpret_cast<const uint4*>((&memory.query)[tile].piece(row_of(round), piece));
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (gradient.present() && row_of(round) < unit.chunk.rows) {
        *at(gradient, round) = results[round];
      }
    }
  }
}

}  // namespace deltarule::detail::gpu::backward::sm90
