// Sixteen value columns of the state, which one warp holds transposed in fp32 accumulators, and the
// two large products on them. Fragment rows g and g + 8 are columns 2 g and 2 g + 1, so that a
// lane's values and outputs are neighbours in memory.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"
#include "cuda/prefill/two_pass/scan/sm80/resting_state.cuh"
#include "cuda/prefill/two_pass/scan/token_sums.cuh"
#include "cuda/ptx/mma.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// Where a lane points ldmatrix in a tile of keys or queries.
template <typename Element>
__device__ __forceinline__ uint32_t operand_offset(const Tile& tile, int row, int key) {
  return row * tile.pitch() + key * sizeof(Element);
}

template <typename Element>
using RightPlanes = RightFragment<OperandOf<Element>, kPlanes<Element>>;

// Two right operands of eight columns, from the four 8x8 matrices that the lanes point to.
template <typename Element, bool kTransposed>
__device__ __forceinline__ RightPlanes<Element> load_operands(uint32_t address) {
  RightPlanes<Element> operands;
#pragma unroll
  for (int plane = 0; plane < kPlanes<Element>; ++plane) {
    ptx::load_matrices<kTransposed>(operands.quarters[plane], address + 16 * plane);
  }
  return operands;
}

// sum += left times one of those two.
template <typename Element>
__device__ __forceinline__ void add_half_product(float (&sum)[4], const LeftPlanes<Element>& left,
                                                 const RightPlanes<Element>& right, int which) {
  const auto multiply = [&](int left_plane, int right_plane) {
    const uint32_t* words = right.quarters[right_plane] + 2 * which;
    ptx::mma_16x8x16<OperandOf<Element>>(sum, left.quarters[left_plane], words[0], words[1]);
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

  Accumulator<kKeys> held;

  __device__ __forceinline__ void take(const RestingState& state, int first_key, int first_column) {
    pair_with(state, first_key, first_column, [](float& own, float& resting) { own = resting; });
  }

  __device__ __forceinline__ void put_back(const RestingState& state, int first_key,
                                           int first_column) {
    pair_with(state, first_key, first_column, [](float& own, float& resting) { resting = own; });
  }

  // products[i] = rows[i] S
  template <int kCount>
  __device__ __forceinline__ void project(const Tile (&rows)[kCount], int first_key,
                                          TokenSums (&products)[kCount]) const {
    const ColumnPacker<Element> packer(held);
    const uint32_t lane_offset = ptx::opaque(operand_offset<Element>(
        rows[0], lane_index() % 8 + lane_index() / 16 * 8, first_key + lane_index() / 8 % 2 * 8));
    TokenSums sums[kCount] = {};
#pragma unroll
    for (int step = 0; step < kKeys / kBlock; ++step) {
      const LeftPlanes<Element> state = packer.pack(held.block(step));
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        const uint32_t first = ptx::shared_address(rows[index].data) + lane_offset;
#pragma unroll
        for (int block = 0; block < TokenSums::kBlocks; ++block) {
          const RightPlanes<Element> operands = load_operands<Element, false>(
              first + operand_offset<Element>(rows[0], block * kBlock, step * kBlock));
          add_half_product<Element>(sums[index].half_block(2 * block), state, operands, 0);
          add_half_product<Element>(sums[index].half_block(2 * block + 1), state, operands, 1);
        }
      }
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
#pragma unroll
      for (int entry = 0; entry < TokenSums::kEntries; ++entry) {
        products[index][entry] = sums[index][entry] * packer.up(entry);
      }
    }
  }

  // S = Diag(decays) S + keys^T updates
  __device__ __forceinline__ void update(const float* decays, const Tile& keys, int first_key,
                                         const TokenSums& updates) {
    const ColumnPacker<Element> packer(updates);
    const LeftPlanes<Element> early = packer.pack(updates.block(0));
    const LeftPlanes<Element> late = packer.pack(updates.block(1));
    const uint32_t first =
        ptx::shared_address(keys.data) + operand_offset<Element>(keys, lane_index(), first_key);
    const float* own_decays = decays + first_key + 2 * quad_lane();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 decay = *reinterpret_cast<const float2*>(own_decays + 8 * tile);
      const RightPlanes<Element> operands =
          load_operands<Element, true>(first + operand_offset<Element>(keys, 0, 8 * tile));
      float(&entries)[4] = held.half_block(tile);
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        entries[element] *= element % 2 == 0 ? decay.x : decay.y;
      }
      // A sum apart also spares a long-lived fp32 state the tensor cores' truncation.
      float scaled[4] = {};
      add_half_product<Element>(kNeedsScaling<Element> ? scaled : entries, early, operands, 0);
      add_half_product<Element>(kNeedsScaling<Element> ? scaled : entries, late, operands, 1);
      if constexpr (kNeedsScaling<Element>) {
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          entries[element] = fmaf(packer.up(element), scaled[element], entries[element]);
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
        visit(held[4 * tile + element],
              first[(8 * tile + element % 2) * steps.key + element / 2 * steps.column]);
      }
    }
  }
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
