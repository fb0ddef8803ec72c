// The scans with mma.sync. No warp waits for another's results, and the last four are producers.
#include "cuda/backward/common/scan_steps.cuh"

namespace deltarule::detail::gpu::backward::sm80 {
namespace {

constexpr int kProducerThreads = 128;

// With kKeyCount 0, any number of keys: the state is in local memory and they stay in global.
template <int kPlaneCount, int kKeyCount>
struct ScanShape {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kKeyBlocks = (kKeys == 0 ? DELTARULE_MAX_HEAD_DIM : kKeys) / kBlock;
  static constexpr int kMostThreads = kProducerThreads + (kPlanes * kKeys == 128 ? 256 : 128);
};

template <typename Shape>
class Scan {
  static constexpr int kPlanes = Shape::kPlanes;
  using Window = RowWindow<kPlanes>;

 public:
  __device__ __forceinline__ explicit Scan(const Work& work)
      : at_(work, ScanShare(work)),
        plan_(work.plan),
        values_(plan_.scan.warps * kBlock),
        layout_(kPlanes, Shape::kKeys, values_, plan_.per_channel) {}

  __device__ __forceinline__ void produce() const {
    const int stages = plan_.scan.stages;
    const Copiers copiers{thread_index() - plan_.scan.warps * 32, kProducerThreads};
    for (int step = 1 - stages; step <= at_.chunks; ++step) {
      turn_ring(stages, step < 0, [&] {
        std::byte* stage = stage_of(step + stages - 1);
        if (step > 0 && plan_.states != nullptr) {
          const Rows& results = at_.adjoint ? plan_.d_residual : plan_.update;
          with_values(stage, [&](const Tile<kPlanes>& tile) {
            Window::of(results, at_.chunk_of(step - 1), at_.head, at_.first_value)
                .write(tile, copiers);
          });
        }
        if (step + stages - 1 < at_.chunks) {
          fetch(step + stages - 1, stage, copiers);
        }
      });
    }
  }

  __device__ __forceinline__ void compute(int warp) const {
    Block state[Shape::kKeyBlocks];
    const auto for_blocks = [&](const auto& body) {
      for_key_blocks([&](int block) { body(block, state[block]); });
    };
    carry_state(at_, warp, for_blocks, [&] {
      for (int step = 0; step <= at_.chunks; ++step) {
        turn_ring(plan_.scan.stages, false, [] {});
        if (step < at_.chunks) {
          at_.adjoint ? advance<true>(step, warp, state) : advance<false>(step, warp, state);
        }
      }
    });
  }

 private:
  template <typename Body>
  __device__ __forceinline__ void for_key_blocks(const Body& body) const {
    if constexpr (Shape::kKeys == 0) {
#pragma unroll 1
      for (int block = 0; block < plan_.key_blocks; ++block) {
        body(block);
      }
    } else {
#pragma unroll
      for (int block = 0; block < Shape::kKeyBlocks; ++block) {
        body(block);
      }
    }
  }

  // Gives the producers' loops a constant width.
  template <typename Body>
  __device__ __forceinline__ void with_values(std::byte* stage, const Body& body) const {
    if (Shape::kMostThreads > kProducerThreads + 128 && values_ == 128) {
      body(Tile<kPlanes>{stage, 128});
    } else {
      body(Tile<kPlanes>{stage, 64});
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* stage_of(int step) const {
    return ptx::dynamic_shared() + step % plan_.scan.stages * layout_.bytes;
  }

  __device__ __forceinline__ void fetch(int step, std::byte* stage, Copiers copiers) const {
    const Chunk chunk = at_.chunk_of(step);
    const int64_t record = at_.record_at(step);
    // With a write gate of its own, w v waits where U will go.
    const Rows& written = at_.work.problem.w.present() ? plan_.update : plan_.value;
    with_values(stage, [&](const Tile<kPlanes>& tile) {
      Window::of(at_.adjoint ? plan_.d_out : written, chunk, at_.head, at_.first_value)
          .fetch(tile, copiers);
    });
    fetch_bytes(stage + layout_.inverse, inverse_of(plan_, record).data,
                triangle_bytes(kInversePlanes), copiers);
    fetch_bytes(stage + layout_.scales, &scan_scales_of(plan_, record),
                layout_.key - layout_.scales, 4 * plan_.scan_scale_count(), copiers);
    if (at_.adjoint) {
      fetch_bytes(stage + layout_.attention, attention_of<kPlanes>(plan_, record).data,
                  triangle_bytes(kPlanes), copiers);
    }
    if constexpr (Shape::kKeys != 0) {
      const auto fetch_keys = [&](const Rows& rows, int offset) {
        Window::of(rows, chunk, at_.key_head).fetch({stage + offset, Shape::kKeys}, copiers);
      };
      fetch_keys(plan_.key, layout_.key);
      if (plan_.per_channel) {
        fetch_keys(plan_.erase, layout_.erase);
      }
      if (at_.adjoint) {
        fetch_keys(plan_.query, layout_.query);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ auto keys_of(const Rows& rows, int step,
                                                        std::byte* tile) const {
    if constexpr (Shape::kKeys == 0) {
      return Window::of(rows, at_.chunk_of(step), at_.key_head);
    } else {
      return Tile<kPlanes>{tile, Shape::kKeys};
    }
  }

  template <bool kAdjoint>
  __device__ __forceinline__ void advance(int step, int warp,
                                          Block (&state)[Shape::kKeyBlocks]) const {
    std::byte* stage = stage_of(step);
    const ChunkSolver<kPlanes, kAdjoint> solver{
        {stage + layout_.inverse},
        {stage + layout_.attention},
        *reinterpret_cast<ScanScales*>(stage + layout_.scales)};
    const Tile<kPlanes> values{stage, values_};
    const auto key = keys_of(plan_.key, step, stage + layout_.key);
    const auto erase = keys_of(plan_.erase, step, stage + layout_.erase);
    const auto query = keys_of(plan_.query, step, stage + layout_.query);

    // Keep the state for the gradient kernel, and read it.
    const Packed<kPlanes> snapshot{at_.snapshot(step, warp)};
    const int kept = snapshot.data != nullptr ? plan_.key_blocks : 0;
    Accumulator<kChunk> stored = {};  // K dS, or E S
    for_key_blocks([&](int block) {
      const Left<kPlanes> part = narrow<kPlanes>(state[block]);
      if (block < kept) {
        snapshot.store(block, part);
      }
#pragma unroll
      for (int token = 0; token < kChunkBlocks; ++token) {
        add_product(stored.block(token), part,
                    right((kAdjoint ? key : erase).block(token, block).transposed()));
      }
    });

    // dR = T^T (P^T dO + K dS), or U = T (w v + E S). The result goes where the values were.
    Block brought[kChunkBlocks], solved[kChunkBlocks];
    Left<kPlanes> direct[kChunkBlocks], update[kChunkBlocks];
    solver.read_values(values, warp, brought, direct);
    solver.solve(brought, stored, solved);
#pragma unroll
    for (int token = 0; token < kChunkBlocks; ++token) {
      values.block(token, warp).place.template store<true>(narrow<kPlanes>(solved[token]));
      update[token] = solver.update(solved[token], token);
    }

    // dS = exp(G_end) dS + E^T dR + Q^T dO, or S = exp(G_end) S + K^T U
    for_key_blocks([&](int block) {
      Block part = scale_columns(state[block], decays_of(solver.scales) + block * kBlock);
#pragma unroll
      for (int token = 0; token < kChunkBlocks; ++token) {
        add_product(part, update[token], right((kAdjoint ? erase : key).block(token, block)));
        if constexpr (kAdjoint) {
          add_product(part, direct[token], right(query.block(token, block)));
        }
      }
      state[block] = part;
    });
  }

  ScanPlace at_;
  const Plan& plan_;
  int values_;  // of this block
  ScanStage layout_;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kMostThreads, 1)
    scan_chunks(const __grid_constant__ Work work) {
  const Scan<Shape> scan(work);
  if (const int warp = uniform(warp_index()); warp < work.plan.scan.warps) {
    scan.compute(warp);
  } else {
    scan.produce();
  }
}

template <int kPlanes, int kKeys>
Status launch(const Work& work, const Queue& queue) {
  const Plan& plan = work.plan;
  const ScanStage layout(kPlanes, kKeys, plan.scan.warps * kBlock, plan.per_channel);
  const Grid grid{.blocks = dim3(ScanShare::block_count(work)),
                  .threads = static_cast<unsigned>(plan.scan.warps * 32 + kProducerThreads),
                  .shared_bytes = static_cast<size_t>(plan.scan.stages * layout.bytes)};
  return gpu::launch(scan_chunks<ScanShape<kPlanes, kKeys>>, grid, queue, work);
}

}  // namespace

Status launch_scan(const Work& work, const Queue& queue) {
  return with_planes(work.plan, [&]<int kPlanes>() {
    constexpr int kMoreKeys = kPlanes == 1 ? 256 : 0;
    return work.plan.scan.keys == 128 ? launch<kPlanes, 128>(work, queue)
                                      : launch<kPlanes, kMoreKeys>(work, queue);
  });
}

}  // namespace deltarule::detail::gpu::backward::sm80
