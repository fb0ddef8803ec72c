// The producer: one thread that moves a stretch's data by TMA.
#pragma once

#include "cuda/backward/sm90/scalar_stretch.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

// It fills the buffers in the order that they come free. The tiles are needed soon after that, so
// they wait in L2, and whatever has been read makes room for them there.
class StretchProducer {
 public:
  __device__ __forceinline__ StretchProducer(const StretchMaps& maps, const Work& work,
                                             StretchMemory& memory)
      : maps_(maps), work_(work), memory_(memory) {}

  __device__ __forceinline__ void run() {
    for_each_item(work_, [&](const Item& item) {
      bool needs_keys = true;
      for_each_unit(work_, item, [&](int head, int span) {
        move_unit(item, head, span, needs_keys);
        if (needs_keys) {
          change_keys(item);
        }
        needs_keys = false;
      });
    });
    store_gradients();
    ptx::wait_box_stores();
  }

 private:
  // Calls copy(map, coordinates, address) for each box of a tile.
  template <typename Copy>
  __device__ __forceinline__ void for_boxes(const RowMap* maps, int tile, const Item& item,
                                            int head, int span, const Copy& copy) const {
#pragma unroll 1
    for (int panel = 0; panel < 4; ++panel) {
      maps[tile].for_boxes(RowMap::box(work_, item.chunk(panel / 2), head,
                                       span * kTileChannels + panel % 2 * kPanelColumns),
                           memory_.query[0].address(4 * tile + panel), copy);
    }
  }

  __device__ __forceinline__ void prefetch(int first_tile, int end, const Item& item, int head,
                                           int span) const {
#pragma unroll 1
    for (int tile = first_tile; tile < end; ++tile) {
      for_boxes(maps_.tiles, tile, item, head, span,
                [](const CUtensorMap& map, int4 at, uint32_t) { ptx::prefetch_box(map, at); });
    }
  }

  __device__ __forceinline__ void load(StretchTile tile, const Item& item, int head, int span,
                                       ptx::Mbarrier& full) const {
    full.expect_bytes(sizeof(StretchTiles));
    for_boxes(maps_.tiles, tile, item, head, span,
              [&](const CUtensorMap& map, int4 at, uint32_t address) {
                ptx::stream_box_in(address, map, at, full);
              });
    full.arrive();
  }

  __device__ __forceinline__ void move_unit(const Item& item, int head, int span, bool needs_keys) {
    const Plan& plan = work_.plan;
    const int64_t offset =
        record_of(work_, item.stretch, head) * plan.state_bytes() + span * kTileStateBytes;
    const auto move_state = [&](FullEmpty& barriers, std::byte* buffer, const std::byte* all) {
      barriers.wait_empty(units_);
      barriers.fill(kTileStateBytes, [&] {
        ptx::stream_bytes_in(buffer, all + offset, kTileStateBytes, barriers.full);
      });
    };
    prefetch(kDOutTile, kTileCount, item, head, span);
    move_state(memory_.state_barriers, memory_.state, plan.states);
    if (needs_keys) {
      prefetch(kQueryTile, kDOutTile, item, item.key_head, 0);
    }
    move_state(memory_.adjoint_barriers, memory_.adjoint, plan.adjoints);

    memory_.d_out_barriers.wait_empty(units_);
    load(kDOutTile, item, head, span, memory_.d_out_barriers.full);

    memory_.update_barriers.wait_empty(units_++);
    ptx::Mbarrier& update_full = memory_.update_barriers.full;
    update_full.expect_bytes(sizeof(memory_.scales));
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      const TokenGates& gates =
          plan.gates[record_of(work_, kStretchChunks * item.stretch + chunk, head)];
      ptx::load_bytes(&memory_.scales[chunk], gates.query_norm, sizeof(TokenScales), update_full);
    }
    load(kUpdateTile, item, head, span, update_full);
    load(kDValueTile, item, head, span, memory_.d_value_full);
  }

  // Returns once the key's tile has been read. The query's may still be in use.
  __device__ __forceinline__ void store_gradients() const {
    const auto store = [&](StretchTile tile, const TokenView& gradient) {
      if (items_ > 0 && gradient.present()) {
        for_boxes(maps_.gradients, tile, held_, held_.key_head, 0,
                  [](const CUtensorMap& map, int4 at, uint32_t address) {
                    ptx::stream_box_out(map, at, address);
                  });
      }
      ptx::wait_box_stores<1>();
    };
    memory_.key_barriers.wait_empty(items_);
    store(kKeyTile, work_.gradients.k);
    store(kQueryTile, work_.gradients.q);
  }

  __device__ __forceinline__ void change_keys(const Item& item) {
    store_gradients();
    load(kKeyTile, item, item.key_head, 0, memory_.key_barriers.full);
    ptx::wait_box_stores();
    load(kQueryTile, item, item.key_head, 0, memory_.query_full);
    held_ = item;
    ++items_;
  }

  const StretchMaps& maps_;
  const Work& work_;
  StretchMemory& memory_;
  Item held_{};  // whose keys are in shared memory
  uint32_t items_ = 0;
  uint32_t units_ = 0;
};

}  // namespace deltarule::detail::gpu::backward::sm90
