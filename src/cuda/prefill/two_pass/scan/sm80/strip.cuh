// Sixteen value columns of the state, which one warp holds transposed in fp32 accumulators, and the
// two large products on them. Fragment rows g and g + 8 are columns 2 g and 2 g + 1, so that a
// lane's values and outputs are neighbours in memory.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"
#include "cuda/prefill/two_pass/scan/sm80/resting_state.cuh"
#include "cuda/prefill/two_pass/scan/token_tiles.cuh"
#include "cuda/ptx/mma.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// Where a lane points ldmatrix in a tile of keys or queries.
template <typename Element>
__device__ __forceinline__ uint32_t operand_offset(const Tile& tile, int row, int key) {
  return row * tile.pitch() + key * sizeof(Element);
}

// Two right operands, from the four 8x8 matrices that the lanes point to.
template <typename Element, bool kTransposed>
__device__ __forceinline__ Halves<Element> load_operands(uint32_t address) {
  Halves<Element> operands;
#pragma unroll
  for (int plane = 0; plane < kPlanes<Element>; ++plane) {
    ptx::load_matrices<kTransposed>(operands.planes[plane], address + 16 * plane);
  }
  return operands;
}

template <typename Element>
__device__ __forceinline__ void multiply_halves(float (&sum)[4], const Halves<Element>& left,
                                                const Halves<Element>& right, int which) {
  const auto multiply = [&](int left_plane, int right_plane) {
    const uint32_t* words = right.planes[right_plane] + 2 * which;
    ptx::mma_16x8x16<OperandOf<Element>>(sum, left.planes[left_plane], words[0], words[1]);
  };
  if constexpr (kIsFloat<Element>) {
    multiply(1, 0);
    multiply(0, 1);
  }
  multiply(0, 0);
}

template <typename Element, int kKeys>
struct Strip {
  static constexpr int kTiles = kKeys / 8;

  float tiles[kTiles][4];

  __device__ __forceinline__ void take(const RestingState& state, int first_key, int first_column) {
    pair_with(state, first_key, first_column, [](float& held, float& resting) { held = resting; });
  }

  __device__ __forceinline__ void put_back(const RestingState& state, int first_key,
                                           int first_column) {
    pair_with(state, first_key, first_column, [](float& held, float& resting) { resting = held; });
  }

  // products[i] = rows[i] S
  template <int kCount>
  __device__ __forceinline__ void project(const Tile (&rows)[kCount], int first_key,
                                          TokenTiles (&products)[kCount]) const {
    const TilePacker<Element> packer(tiles);
    const uint32_t lane_offset = ptx::opaque(operand_offset<Element>(
        rows[0], lane_index() % 8 + lane_index() / 16 * 8, first_key + lane_index() / 8 % 2 * 8));
    float sums[kCount * kTokenTiles][4] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const Halves<Element> state = packer.pack(tiles[tile], tiles[tile + 1]);
#pragma unroll
      for (int index = 0; index < kCount * kTokenTiles; index += 2) {
        const uint32_t first = ptx::shared_address(rows[index / kTokenTiles].data) + lane_offset;
        const Halves<Element> operands = load_operands<Element, false>(
            first + operand_offset<Element>(rows[0], index % kTokenTiles * 8, 8 * tile));
        multiply_halves(sums[index], state, operands, 0);
        multiply_halves(sums[index + 1], state, operands, 1);
      }
    }
#pragma unroll
    for (int index = 0; index < kCount * kTokenTiles; ++index) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        products[index / kTokenTiles][index % kTokenTiles][element] =
            sums[index][element] * packer.scales[element / 2].up;
      }
    }
  }

  // S = Diag(decays) S + keys^T updates
  __device__ __forceinline__ void update(const float* decays, const Tile& keys, int first_key,
                                         const TokenTiles& updates) {
    const TilePacker<Element> packer(updates);
    const Halves<Element> early = packer.pack(updates[0], updates[1]);
    const Halves<Element> late = packer.pack(updates[2], updates[3]);
    const uint32_t first =
        ptx::shared_address(keys.data) + operand_offset<Element>(keys, lane_index(), first_key);
    const float* own_decays = decays + first_key + 2 * quad_lane();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 decay = *reinterpret_cast<const float2*>(own_decays + 8 * tile);
      const Halves<Element> operands =
          load_operands<Element, true>(first + operand_offset<Element>(keys, 0, 8 * tile));
      float(&entries)[4] = tiles[tile];
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        entries[element] *= element % 2 == 0 ? decay.x : decay.y;
      }
      // A sum apart also spares a long-lived fp32 state the tensor cores' truncation.
      float scaled[4] = {};
      multiply_halves(kNeedsScaling<Element> ? scaled : entries, early, operands, 0);
      multiply_halves(kNeedsScaling<Element> ? scaled : entries, late, operands, 1);
      if constexpr (kNeedsScaling<Element>) {
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          entries[element] = fmaf(packer.scales[element / 2].up, scaled[element], entries[element]);
        }
      }
    }
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void pair_with(const RestingState& state, int first_key,
                                            int first_column, Visit visit) {
    const RestingState::Steps steps = state.steps();
    float* first = &state.at(first_key + 2 * quad_lane(), first_column + 2 * quad_index());
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        visit(tiles[tile][element],
              first[(8 * tile + element % 2) * steps.key + element / 2 * steps.column]);
      }
    }
  }
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
