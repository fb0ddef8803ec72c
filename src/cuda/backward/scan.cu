// The two sequential passes over a sequence's chunks, side by side. With E = -b k exp(G),
// K = k exp(G_end - G) and Q = scale q exp(G):
//
//     states, first to last:    U  = T   (w v    + E S)     S  = exp(G_end) S  + K^T U
//     adjoints, last to first:  dR = T^T (P^T dO + K dS)    dS = exp(G_end) dS + E^T dR + Q^T dO
//
// Value channels are independent, so a warp keeps 16 of them, transposed, in its accumulators and
// never waits for another's results. The last four warps only move data.
#include "cuda/backward/inverse.cuh"

namespace deltarule::detail::backward {
namespace {

constexpr int kMovers = 128;

// With kKeyCount 0, any number of keys: the state is in local memory and they stay in global.
template <int kPlaneCount, int kKeyCount>
struct ScanShape {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kKeyBlocks = (kKeys == 0 ? DELTARULE_MAX_HEAD_DIM : kKeys) / kBlock;
  static constexpr int kMostThreads = kMovers + (kPlanes * kKeys == 128 ? 256 : 128);
};

template <typename Shape>
class Scan {
  static constexpr int kPlanes = Shape::kPlanes;
  using Window = RowWindow<kPlanes>;

 public:
  __device__ __forceinline__ explicit Scan(const Work& work)
      : work_(work),
        plan_(work.plan),
        values_(plan_.scan.warps * kBlock),
        layout_(kPlanes, Shape::kKeys, values_, plan_.per_channel) {
    const unsigned slices = ceil_div(plan_.value_blocks, plan_.scan.warps);
    const unsigned passes = plan_.states != nullptr ? 2 : 1;
    const unsigned sequence_head = blockIdx.x / slices / passes;
    first_value_ = static_cast<int>(blockIdx.x % slices) * values_;
    adjoint_ = blockIdx.x / slices % passes == 0;
    head_ = static_cast<int>(sequence_head % work.problem.value_heads);
    key_head_ = plan_.per_channel ? head_ : work.problem.k.head_of(head_);
    index_ = static_cast<int>(sequence_head / work.problem.value_heads);
    sequence_ = resolve_sequence(work.problem, index_);
    chunks_ = static_cast<int>(ceil_div<int64_t>(sequence_.length, kChunk));
    first_slot_ = first_slot(work.problem, sequence_, index_);
  }

  __device__ __forceinline__ void move_data() const {
    const int stages = plan_.scan.stages;
    const Team team{thread_index() - plan_.scan.warps * 32, kMovers};
    for (int step = 1 - stages; step <= chunks_; ++step) {
      turn_ring(stages, step < 0, [&] {
        std::byte* stage = stage_of(step + stages - 1);
        if (step > 0 && plan_.states != nullptr) {
          const Rows& results = adjoint_ ? plan_.d_residual : plan_.update;
          with_values(stage, [&](const Tile<kPlanes>& tile) {
            Window::of(results, chunk_of(step - 1), head_, first_value_).write(tile, team);
          });
        }
        if (step + stages - 1 < chunks_) {
          fetch(step + stages - 1, stage, team);
        }
      });
    }
  }

  __device__ __forceinline__ void compute(int warp) const {
    Block state[Shape::kKeyBlocks];
    const StateView& start = adjoint_ ? work_.gradients.final_state : work_.problem.initial_state;
    for_key_blocks([&](int block) { state[block] = load_state(start, warp, block); });
    for (int step = 0; step <= chunks_; ++step) {
      turn_ring(plan_.scan.stages, false, [] {});
      if (step < chunks_) {
        adjoint_ ? advance<true>(step, warp, state) : advance<false>(step, warp, state);
      }
    }
    if (const StateView& end = work_.gradients.initial_state; adjoint_ && end.present()) {
      for_key_blocks([&](int block) { store_state(end, warp, block, state[block]); });
    }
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

  // Gives the movers' loops a constant width.
  template <typename Body>
  __device__ __forceinline__ void with_values(std::byte* stage, const Body& body) const {
    if (Shape::kMostThreads > kMovers + 128 && values_ == 128) {
      body(Tile<kPlanes>{stage, 128});
    } else {
      body(Tile<kPlanes>{stage, 64});
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* stage_of(int step) const {
    return ptx::dynamic_shared() + step % plan_.scan.stages * layout_.bytes;
  }
  [[nodiscard]] __device__ __forceinline__ int position_of(int step) const {
    return adjoint_ ? chunks_ - 1 - step : step;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t record_at(int step) const {
    return record_of(work_, first_slot_ + position_of(step), head_);
  }
  [[nodiscard]] __device__ __forceinline__ Chunk chunk_of(int step) const {
    const int done = position_of(step) * kChunk;
    return {static_cast<int>(sequence_.batch), static_cast<int>(sequence_.first_row) + done,
            min(kChunk, static_cast<int>(sequence_.length) - done)};
  }

  // Calls body(element, offset in the view) for this lane's part of a block of the state.
  template <typename Body>
  __device__ __forceinline__ void for_state_elements(const StateView& view, int warp, int block,
                                                     const Body& body) const {
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      const int key = block * kBlock + own_column(element);
      const int value = first_value_ + warp * kBlock + own_row(element);
      if (key < work_.problem.key_dim && value < work_.problem.value_dim) {
        body(element,
             view.offset(index_, head_) + key * view.key_stride + value * view.value_stride);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Block load_state(const StateView& view, int warp,
                                                            int block) const {
    Block part;
    if (view.dtype == DELTARULE_F32 && !sequence_.skipped) {
      for_state_elements(view, warp, block, [&](int element, int64_t offset) {
        part[element] = static_cast<const float*>(view.data)[offset];
      });
    } else if (view.present() && !sequence_.skipped) {
      for_state_elements(view, warp, block, [&](int element, int64_t offset) {
        part[element] = gpu::load_element(view.data, DELTARULE_BF16, offset);
      });
    }
    return part;
  }

  __device__ __forceinline__ void store_state(const StateView& view, int warp, int block,
                                              const Block& part) const {
    const int dtype = view.dtype == DELTARULE_F32 ? DELTARULE_F32 : DELTARULE_BF16;
    for_state_elements(view, warp, block, [&](int element, int64_t offset) {
      gpu::store_element(view.data, dtype, offset, part[element]);
    });
  }

  __device__ __forceinline__ void fetch(int step, std::byte* stage, Team team) const {
    const Chunk chunk = chunk_of(step);
    const int64_t record = record_at(step);
    // With a write gate of its own, w v waits where U will go.
    const Rows& written = work_.problem.w.present() ? plan_.update : plan_.value;
    with_values(stage, [&](const Tile<kPlanes>& tile) {
      Window::of(adjoint_ ? plan_.d_out : written, chunk, head_, first_value_).fetch(tile, team);
    });
    fetch_bytes(stage + layout_.inverse, inverse_of(plan_, record).data,
                triangle_bytes(kInversePlanes), team);
    fetch_bytes(stage + layout_.scales, &scan_scales_of(plan_, record),
                layout_.key - layout_.scales, 4 * plan_.scan_scale_count(), team);
    if (adjoint_) {
      fetch_bytes(stage + layout_.attention, attention_of<kPlanes>(plan_, record).data,
                  triangle_bytes(kPlanes), team);
    }
    if constexpr (Shape::kKeys != 0) {
      const auto fetch_keys = [&](const Rows& rows, int offset) {
        Window::of(rows, chunk, key_head_).fetch({stage + offset, Shape::kKeys}, team);
      };
      fetch_keys(plan_.key, layout_.key);
      if (plan_.per_channel) {
        fetch_keys(plan_.erase, layout_.erase);
      }
      if (adjoint_) {
        fetch_keys(plan_.query, layout_.query);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ auto keys_of(const Rows& rows, int step,
                                                        std::byte* tile) const {
    if constexpr (Shape::kKeys == 0) {
      return Window::of(rows, chunk_of(step), key_head_);
    } else {
      return Tile<kPlanes>{tile, Shape::kKeys};
    }
  }

  // Every matrix here is transposed: its rows are this warp's value channels.
  template <bool kAdjoint>
  __device__ __forceinline__ void advance(int step, int warp,
                                          Block (&state)[Shape::kKeyBlocks]) const {
    std::byte* stage = stage_of(step);
    auto& scales = *reinterpret_cast<ScanScales*>(stage + layout_.scales);
    const Tile<kPlanes> values{stage, values_};
    const auto key = keys_of(plan_.key, step, stage + layout_.key);
    const auto erase = keys_of(plan_.erase, step, stage + layout_.erase);
    const auto query = keys_of(plan_.query, step, stage + layout_.query);

    // Keep the state for the gradient kernel, and read it.
    const int value_block = first_value_ / kBlock + warp;
    const int kept =
        plan_.states != nullptr && value_block < plan_.value_blocks ? plan_.key_blocks : 0;
    const Packed<kPlanes> snapshot{(kAdjoint ? plan_.adjoints : plan_.states) +
                                   record_at(step) * plan_.state_bytes() +
                                   value_block * plan_.key_blocks * kPlanes * kBlockBytes};
    Block residual[kChunkBlocks];
    for_key_blocks([&](int block) {
      const Left<kPlanes> part = narrow<kPlanes>(state[block]);
      if (block < kept) {
        snapshot.store(block, part);
      }
#pragma unroll
      for (int token = 0; token < kChunkBlocks; ++token) {
        add_product(residual[token], part,
                    right((kAdjoint ? key : erase).block(token, block).transposed()));
      }
    });

    // Add what the chunk itself brings.
    Left<kPlanes> direct[kChunkBlocks];
#pragma unroll
    for (int token = 0; token < kChunkBlocks; ++token) {
      const Left<kPlanes> given = values.block(token, warp).transposed();
      const int first = token * kBlock;
      residual[token] =
          scale_columns(residual[token], (kAdjoint ? scales.key : scales.erase) + first);
      const Block scaled =
          scale_columns(widen(given), (kAdjoint ? scales.query : scales.write) + first);
      if constexpr (kAdjoint) {
        direct[token] = narrow<kPlanes>(scaled);
        const Packed<kPlanes> attention{stage + layout_.attention};
#pragma unroll
        for (int early = 0; early <= token; ++early) {
          add_product(residual[early], given, right(attention.block(token, early)));
        }
      } else {
#pragma unroll
        for (int element = 0; element < 8; ++element) {
          residual[token][element] += scaled[element];
        }
      }
    }

    // Solve, and leave the result where the values were.
    const Packed<kInversePlanes> inverse{stage + layout_.inverse};
    Left<kPlanes> known[kChunkBlocks], update[kChunkBlocks];
#pragma unroll
    for (int token = 0; token < kChunkBlocks; ++token) {
      known[token] = narrow<kPlanes>(residual[token]);
    }
    Block solved[kChunkBlocks];
#pragma unroll
    for (int late = 0; late < kChunkBlocks; ++late) {
#pragma unroll
      for (int early = 0; early <= late; ++early) {
        if constexpr (kAdjoint) {
          add_product(solved[early], known[late], right(inverse.block(late, early)));
        } else {
          add_product(solved[late], known[early], right(inverse.block(late, early).transposed()));
        }
      }
    }
#pragma unroll
    for (int token = 0; token < kChunkBlocks; ++token) {
      values.block(token, warp).place.template store<true>(narrow<kPlanes>(solved[token]));
      update[token] = narrow<kPlanes>(
          scale_columns(solved[token], (kAdjoint ? scales.erase : scales.key) + token * kBlock));
    }

    for_key_blocks([&](int block) {
      Block part = scale_columns(state[block], decays_of(scales) + block * kBlock);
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

  const Work& work_;
  const Plan& plan_;
  int values_;  // of this block
  ScanStage layout_;
  Sequence sequence_;
  int64_t first_slot_;
  int index_, head_, key_head_, first_value_, chunks_;
  bool adjoint_;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kMostThreads, 1)
    scan_chunks(const __grid_constant__ Work work) {
  const Scan<Shape> scan(work);
  if (const int warp = warp_index(); warp < work.plan.scan.warps) {
    scan.compute(warp);
  } else {
    scan.move_data();
  }
}

template <int kPlanes, int kKeys>
Status launch(const Work& work, const gpu::Queue& queue) {
  const Plan& plan = work.plan;
  const ScanStage layout(kPlanes, kKeys, plan.scan.warps * kBlock, plan.per_channel);
  const int64_t blocks = work.problem.sequences * work.problem.value_heads *
                         ceil_div(plan.value_blocks, plan.scan.warps) *
                         (plan.states != nullptr ? 2 : 1);
  const gpu::Grid grid{.blocks = dim3(static_cast<unsigned>(blocks)),
                       .threads = static_cast<unsigned>(plan.scan.warps * 32 + kMovers),
                       .shared_bytes = static_cast<size_t>(plan.scan.stages * layout.bytes)};
  return gpu::launch(scan_chunks<ScanShape<kPlanes, kKeys>>, grid, queue, work);
}

}  // namespace

Status launch_scans(const Work& work, const gpu::Queue& queue) {
  if (work.plan.planes == 1) {
    return work.plan.scan.keys == 128 ? launch<1, 128>(work, queue) : launch<1, 256>(work, queue);
  }
  return work.plan.scan.keys == 128 ? launch<2, 128>(work, queue) : launch<2, 0>(work, queue);
}

}  // namespace deltarule::detail::backward
