// The sizes and records that the GPU backward's planner and kernels must agree on.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "core/views.hpp"
#include "plan/tile_sizes.hpp"

namespace deltarule::detail::gpu::backward {

inline constexpr int kChunk = 64;  // tokens
inline constexpr int kChunkBlocks = kChunk / kBlock;
inline constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;
inline constexpr int kBlockBytes = kBlock * kBlock * 2;  // of one plane
inline constexpr int kPiece = 8;                         // elements in 16 bytes

// An operand is a sum of planes of bf16: one for bf16 inputs, two for fp16 and three for fp32. The
// inverse always has two: with similar keys, the rounding of one would be the largest error.
inline constexpr int kInversePlanes = 2;

// A spare piece after each row keeps ldmatrix clear of bank conflicts.
DELTARULE_SHARED constexpr int row_pitch(int columns) { return (columns + kPiece) * 2; }
DELTARULE_SHARED constexpr int tile_bytes(int planes, int columns) {
  return planes * kChunk * row_pitch(columns);
}
DELTARULE_SHARED constexpr int triangle_bytes(int planes) {
  return planes * kTriangleBlocks * kBlockBytes;
}

struct Chunk {
  int32_t batch = 0;
  int32_t first_row = 0;
  int32_t rows = 0;  // 0: this slot is unused
};

// What the scans multiply each token's operands by. The chunk's decay of each key channel follows.
struct ScanScales {
  float erase[kChunk];
  float write[kChunk];
  float key[kChunk];
  float query[kChunk];
};

// A chunk's scalars after the activations. Per-channel variants fill only the first three.
struct TokenGates {
  float beta[kChunk];
  float query_norm[kChunk];  // with the scale
  float key_norm[kChunk];
  float log2_decay[kChunk];  // from the chunk's start to this token, inclusive
  float gate_slope[kChunk];  // of the log decay, by the raw gate
  float rate_slope[kChunk];  // and by a_log
};

// The byte offsets in one stage of a scan's shared memory, which starts with the values.
struct ScanStage {
  int inverse, attention, scales, key, erase, query, bytes;

  // With `keys` 0 the key operands stay in global memory.
  DELTARULE_SHARED constexpr ScanStage(int planes, int keys, int values, bool per_channel)
      : inverse(tile_bytes(planes, values)),
        attention(inverse + triangle_bytes(kInversePlanes)),
        scales(attention + triangle_bytes(planes)),
        key(scales + static_cast<int>(sizeof(ScanScales)) +
            4 * (keys == 0 ? DELTARULE_MAX_HEAD_DIM : keys)),
        erase(key + (keys != 0 && per_channel ? tile_bytes(planes, keys) : 0)),
        query(erase + (keys != 0 ? tile_bytes(planes, keys) : 0)),
        bytes(query + (keys != 0 ? tile_bytes(planes, keys) : 0)) {}
};

// Hopper's kernels take this many channels at a time, with zeros for those that do not exist.
inline constexpr int kTileChannels = 128;
inline constexpr int kHopperSharedBytes = 227 * 1024;

// The gradient kernel takes key channels a span at a time and value channels a slice at a time.
struct GradientShape {
  int planes;
  bool per_channel;

  static constexpr int kSharedVectorBytes = 5376;
  static constexpr int kExchangePitch = 72;  // floats
  // Per-channel gates multiply only across blocks of tokens. That takes the triangles without their
  // diagonals, all the keys, and the queries and erasing keys of every block but the first.
  static constexpr int kCrossingBlocks = kTriangleBlocks - kChunkBlocks;
  static constexpr int kDecayedColumns = kChunk + 2 * (kChunk - kBlock);

  [[nodiscard]] DELTARULE_SHARED constexpr int span() const {
    return planes == 1 && !per_channel ? 128 : 64;
  }
  [[nodiscard]] DELTARULE_SHARED constexpr int slice() const { return planes == 1 ? 32 : 16; }
  // Of dP and dA. As far as keys are alike, their entries cancel in a scalar gate's gradient.
  [[nodiscard]] DELTARULE_SHARED constexpr int pair_planes() const {
    return planes == 1 && !per_channel ? 2 : planes;
  }
  [[nodiscard]] DELTARULE_SHARED constexpr int state_bytes() const {
    return planes * span() * slice() * 2;
  }
  // dO, U and dR, and the values, which only a write gate needs.
  [[nodiscard]] DELTARULE_SHARED constexpr int stage_tiles() const { return per_channel ? 4 : 3; }
  [[nodiscard]] DELTARULE_SHARED constexpr int stage_bytes() const {
    return stage_tiles() * tile_bytes(planes, slice()) + 2 * state_bytes() + 4 * kChunk;
  }
  // What is in use only between two heads' slices, and so may lie over a lone stage.
  [[nodiscard]] DELTARULE_SHARED constexpr int transient_bytes() const {
    constexpr int kExchangeBytes = 3 * kChunk * kExchangePitch * 4;
    const int decayed = tile_bytes(planes, kDecayedColumns);
    const int larger = decayed > kExchangeBytes ? decayed : kExchangeBytes;
    return per_channel ? larger : 2 * triangle_bytes(pair_planes());
  }
  [[nodiscard]] DELTARULE_SHARED constexpr int lasting_bytes() const {
    const int matrices = 2 * (planes * kCrossingBlocks * kBlockBytes + kChunk * kBlock * 4);
    return kSharedVectorBytes + (per_channel ? matrices : 2 * tile_bytes(planes, span()));
  }
  [[nodiscard]] DELTARULE_SHARED constexpr int shared_bytes(int stages) const {
    const int larger = stage_bytes() > transient_bytes() ? stage_bytes() : transient_bytes();
    return lasting_bytes() + (stages == 1 ? larger : transient_bytes() + stages * stage_bytes());
  }
};

}  // namespace deltarule::detail::gpu::backward
