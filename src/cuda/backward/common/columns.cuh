// With per-channel gates, a thread takes one key channel of 16 tokens. Decays are then only ever
// multiplied, never divided or subtracted as logs, so any gate is safe, -inf included.
#pragma once

#include "cuda/backward/common/moves.cuh"
#include "cuda/ops/gate_gradients.cuh"

namespace deltarule::detail::gpu::backward {

struct Column {
  float at[kBlock] = {};

  __device__ __forceinline__ float& operator[](int token) { return at[token]; }
  __device__ __forceinline__ float operator[](int token) const { return at[token]; }

  [[nodiscard]] __device__ __forceinline__ Piece piece(int half) const {
    Piece part;
#pragma unroll
    for (int index = 0; index < kPiece; ++index) {
      part.at[index] = at[half * kPiece + index];
    }
    return part;
  }

  __device__ __forceinline__ Column operator*(float factor) const {
    Column product;
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      product[token] = at[token] * factor;
    }
    return product;
  }

  // As row `row` of a transposed tile.
  template <int kPlanes>
  __device__ __forceinline__ void store(const Tile<kPlanes>& tile, int row, int block) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_planes(tile.at(row, block * kBlock + half * kPiece), kPlanes, tile.bytes() / kPlanes,
                   piece(half));
    }
  }
};

// A column's place in the caller's tensors.
struct ColumnPlace {
  Chunk tokens;  // at most 16
  int head;
  int channel;

  __device__ __forceinline__ ColumnPlace(const Chunk& chunk, int block, int value_head, int key,
                                         int key_dim)
      : tokens{chunk.batch, chunk.first_row + block * kBlock,
               key < key_dim ? min(chunk.rows - block * kBlock, kBlock) : 0},
        head(value_head),
        channel(key) {}

  // Calls body(token, its address) for the tokens that exist. A scalar gate has no channel axis.
  template <typename Element, typename Body>
  __device__ __forceinline__ void for_elements(const TokenView& view, const Body& body) const {
    Element* element = static_cast<Element*>(view.data) +
                       view.offset(tokens.batch, tokens.first_row, head) +
                       (view.per_channel ? channel : 0);
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      if (token < tokens.rows) {
        body(token, element);
      }
      element += view.token_stride;
    }
  }

  __device__ __forceinline__ void store(const TokenView& view, const Column& column) const {
    if (view.present()) {
      with_element(view.dtype, [&]<typename Element>(Element) {
        for_elements<Element>(view, [&](int token, Element* element) {
          *element = static_cast<Element>(column[token]);
        });
      });
    }
  }
};

// A column's bits. Loading and widening are apart, so that the loads can be started early.
struct RawColumn {
  uint32_t bits[kBlock] = {};

  RawColumn() = default;
  __device__ __forceinline__ RawColumn(const TokenView& view, const ColumnPlace& place) {
    const auto load = [&](int token, const auto* element) { bits[token] = *element; };
    if (view.dtype == DELTARULE_F32) {
      place.for_elements<uint32_t>(view, load);
    } else if (view.present()) {
      place.for_elements<uint16_t>(view, load);
    }
  }

  // One plane means bf16 inputs, and then no gate is fp16.
  template <int kPlanes>
  [[nodiscard]] __device__ __forceinline__ Column widen(int dtype) const {
    Column column;
    const uint32_t shift = dtype == DELTARULE_F32 ? 0 : 16;
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      column[token] = kPlanes == 2 && dtype == DELTARULE_F16
                          ? unpack<Half>(bits[token]).x
                          : __uint_as_float(bits[token] << shift);
    }
    return column;
  }

  // But q and k may be, after a layer's convolution.
  template <int kPlanes>
  [[nodiscard]] __device__ __forceinline__ Column widen_keys(int dtype) const {
    return kPlanes == 1 && dtype == DELTARULE_F16 ? widen<2>(DELTARULE_F16) : widen<kPlanes>(dtype);
  }
};

struct RawColumns {
  RawColumn query, key, gate, beta;

  RawColumns() = default;
  __device__ __forceinline__ RawColumns(const Problem& problem, const ColumnPlace& place)
      : query(problem.q, place), key(problem.k, place), gate(problem.g, place) {
    if (problem.beta.per_channel) {
      beta = RawColumn(problem.beta, place);
    }
  }

  // Tokens that do not exist have no decay.
  template <int kPlanes>
  [[nodiscard]] __device__ __forceinline__ Column log_decays(const Problem& problem,
                                                             const DecayGate& activation,
                                                             const ColumnPlace& place) const {
    Column column = gate.widen<kPlanes>(problem.g.dtype);
    if (is_plain_gate(problem)) {
      return column;
    }
    const auto activate = [&](const auto& log_decay) {
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        const float g = log_decay(column[token]);
        column[token] = token < place.tokens.rows ? g : 0;
      }
    };
    if constexpr (kPlanes == 1) {
      with_quick_activation(problem, [&](const auto& quick) {
        activate([&](float raw) { return quick(activation, raw).log_decay; });
      });
    } else {
      activate([&](float raw) { return activation.log_decay(problem, raw); });
    }
    return column;
  }

  // `scalars` are these tokens' betas where there is only one for each.
  template <int kPlanes>
  [[nodiscard]] __device__ __forceinline__ Column betas(const Problem& problem,
                                                        const float* scalars) const {
    Column column;
    if (!problem.beta.per_channel) {
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        column[token] = scalars[token];
      }
      return column;
    }
    column = beta.widen<kPlanes>(problem.beta.dtype);
    if (problem.beta_activation != DELTARULE_BETA_IDENTITY) {
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        column[token] = erase_gate(problem, column[token]);
      }
    }
    return column;
  }
};

}  // namespace deltarule::detail::gpu::backward
