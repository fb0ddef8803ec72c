// The scans with wgmma: a warpgroup takes 64 value channels. The triangular products stay on
// mma.sync, which skips their empty blocks.
#include "cuda/backward/common/scan_steps.cuh"
#include "cuda/backward/sm90/panels.cuh"

namespace deltarule::detail::gpu::backward::sm90 {
namespace {

constexpr int kComputeRegisters = 232;
constexpr int kProducerRegisters = 40;
// The states' smaller stages would fit five times, and then take bandwidth from the slower
// adjoints.
constexpr int kMostStages = 3;

// The first index is 1 for the adjoints.
struct ScanMaps {
  RowMap values[2], results[2];
  RowMap key, erase, query;
};

struct alignas(1024) Notes {
  std::byte inverse[triangle_bytes(kInversePlanes)];
  std::byte attention[triangle_bytes(1)];
  ScanScales scales;
  float decays[kTileChannels];
  FullEmpty barriers;
};
constexpr int kNotesBytes = sizeof(Notes);

// A stage is its notes, the values, and then up to three tiles of keys.
class Ring {
 public:
  __device__ __forceinline__ Ring(const Plan& plan, int warps, bool adjoint)
      : groups_(warps / kChunkBlocks),
        erase_(plan.per_channel ? kTileBytes : 0),
        bytes_(kNotesBytes + groups_ * kPanelBytes + erase_ + (adjoint ? 2 : 1) * kTileBytes),
        stages_(min(kHopperSharedBytes / bytes_, kMostStages)) {}

  [[nodiscard]] __device__ __forceinline__ int groups() const { return groups_; }
  [[nodiscard]] __device__ __forceinline__ int stages() const { return stages_; }
  [[nodiscard]] __device__ __forceinline__ int tile_bytes() const { return bytes_ - kNotesBytes; }
  [[nodiscard]] __device__ __forceinline__ uint32_t phase() const { return phase_; }

  [[nodiscard]] __device__ __forceinline__ Notes& notes() const {
    return *reinterpret_cast<Notes*>(ptx::dynamic_shared() + offset_);
  }
  [[nodiscard]] __device__ __forceinline__ ChunkTile values() const {
    return {{ptx::dynamic_shared() + offset_ + kNotesBytes}};
  }
  [[nodiscard]] __device__ __forceinline__ ChunkTile key() const {
    return {{values().data + groups_ * kPanelBytes}};
  }
  [[nodiscard]] __device__ __forceinline__ ChunkTile erase() const {
    return {{key().data + erase_}};
  }
  [[nodiscard]] __device__ __forceinline__ ChunkTile query() const {
    return {{erase().data + kTileBytes}};
  }

  __device__ __forceinline__ void advance() {
    offset_ += bytes_;
    if (offset_ == stages_ * bytes_) {
      offset_ = 0;
      ++phase_;
    }
  }

 private:
  int groups_, erase_, bytes_, stages_;
  int offset_ = 0;
  uint32_t phase_ = 0;
};

__device__ __forceinline__ void fill_stage(const ScanMaps& maps, const ScanPlace& at,
                                           const Ring& ring, int step) {
  const Plan& plan = at.work.plan;
  Notes& notes = ring.notes();
  ptx::Mbarrier& full = notes.barriers.full;
  const Chunk chunk = at.chunk_of(step);
  const int64_t record = at.record_at(step);
  constexpr uint32_t kScaleBytes = sizeof(notes.scales) + sizeof(notes.decays);
  const uint32_t bytes = ring.tile_bytes() + sizeof(notes.inverse) + kScaleBytes +
                         (at.adjoint ? sizeof(notes.attention) : 0);
  notes.barriers.fill(bytes, [&] {
    const RowBox keys = RowMap::box(at.work, chunk, at.key_head, 0);
    maps.key.load(ring.key(), 2, keys, full);
    maps.values[at.adjoint].load(ring.values(), ring.groups(),
                                 RowMap::box(at.work, chunk, at.head, at.first_value), full);
    ptx::load_bytes(notes.inverse, inverse_of(plan, record).data, sizeof(notes.inverse), full);
    ptx::load_bytes(&notes.scales, &scan_scales_of(plan, record), kScaleBytes, full);
    if (plan.per_channel) {
      maps.erase.load(ring.erase(), 2, keys, full);
    }
    if (at.adjoint) {
      maps.query.load(ring.query(), 2, keys, full);
      ptx::load_bytes(notes.attention, attention_of<1>(plan, record).data, sizeof(notes.attention),
                      full);
    }
  });
}

// By one thread. A stage's results lie where its values were, and leave before it is filled again.
__device__ __forceinline__ void produce(const ScanMaps& maps, const ScanPlace& at) {
  Ring ring(at.work.plan, at.warps, at.adjoint);
  for (int step = 0; step < at.chunks + ring.stages(); ++step, ring.advance()) {
    if (const int done = step - ring.stages(); done >= 0) {
      ring.notes().barriers.wait_empty(ring.phase());
      if (at.work.plan.states != nullptr) {
        maps.results[at.adjoint].store(
            ring.values(), ring.groups(),
            RowMap::box(at.work, at.chunk_of(done), at.head, at.first_value));
        ptx::wait_box_stores();
      }
    }
    if (step < at.chunks) {
      fill_stage(maps, at, ring, step);
    }
  }
}

template <bool kAdjoint>
__device__ __forceinline__ void advance(const ScanPlace& at, const Ring& ring, int step, int warp,
                                        ChannelSums& state) {
  Notes& notes = ring.notes();
  const ChunkSolver<1, kAdjoint> solver{{notes.inverse}, {notes.attention}, notes.scales};

  // Read the state. Meanwhile keep it, decay it, and take in the chunk's own values.
  Left<1> packed[kTileBlocks];
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    packed[block] = narrow<1>(state.block(block));
  }
  notes.barriers.full.wait(ring.phase());
  TokenSums stored;
  pin(packed);
  ptx::wgmma_wait<0>();  // nothing is running, but ptxas would otherwise wait before the decay
  ptx::wgmma_fence();
  issue_gemm_nt(stored, packed, kAdjoint ? ring.key() : ring.erase());  // K dS, or E S
  ptx::wgmma_commit();
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    state.block(block) = scale_columns(state.block(block), notes.decays + block * kBlock);
  }
  if (const Packed<1> snapshot{at.snapshot(step, warp)}; snapshot.data != nullptr) {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      snapshot.store(block, packed[block]);
    }
  }
  Block brought[kChunkBlocks];
  Left<1> direct[kChunkBlocks];
  solver.read_values(ring.values(), warp, brought, direct);
  await_products(stored);
  pin(packed);

  Block solved[kChunkBlocks];
  Left<1> update[kChunkBlocks];
  solver.solve(brought, stored, solved);  // dR = T^T (P^T dO + K dS), or U = T (w v + E S)
  if constexpr (kAdjoint) {
    pin(direct);
    pin(state);
    ptx::wgmma_fence();
    issue_gemm_nn(state, direct, ring.query());  // dS += Q^T dO
  }
#pragma unroll
  for (int token = 0; token < kChunkBlocks; ++token) {
    update[token] = solver.update(solved[token], token);
  }
  pin(update);
  if constexpr (!kAdjoint) {
    pin(state);
  }
  ptx::wgmma_fence();
  // dS += E^T dR, or S += K^T U
  issue_gemm_nn(state, update, kAdjoint ? ring.erase() : ring.key());
  ptx::wgmma_commit();

  // What is kept of dR is times a scalar beta, and so is dv itself.
#pragma unroll
  for (int token = 0; token < kChunkBlocks; ++token) {
    const Block kept = kAdjoint ? scale_columns(solved[token], notes.scales.write + token * kBlock)
                                : solved[token];
    ring.values().block(token, warp).place.store<true>(narrow<1>(kept));
  }
  ptx::fence_async_proxy();
  __syncwarp();  // ptxas 12.8 and 12.9 crash if the wait follows the fence directly
  await_products(state);
  notes.barriers.empty.arrive();
}

template <bool kAdjoint>
__device__ __forceinline__ void compute(const ScanPlace& at, int warp) {
  ChannelSums state;
  const auto for_blocks = [&](const auto& body) {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      body(block, state.block(block));
    }
  };
  carry_state(at, warp, for_blocks, [&] {
    Ring ring(at.work.plan, at.warps, kAdjoint);
    for (int step = 0; step < at.chunks; ++step, ring.advance()) {
      advance<kAdjoint>(at, ring, step, warp, state);
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    scan_with_wgmma(const __grid_constant__ ScanMaps maps, const __grid_constant__ Work work) {
  // No kernel lets this or the next start early: their blocks are then slower throughout.
  ptx::wait_for_prior_grid();
  ScanShare share(work);
  share.warps = uniform(share.warps);
  if (share.warps == 0) {
    return;
  }
  if (thread_index() == 0) {
    for (Ring ring(work.plan, share.warps, share.adjoint); ring.phase() == 0; ring.advance()) {
      ring.notes().barriers.init(ring.groups() * kGroupThreads);
    }
    ptx::fence_async_proxy();
  }
  __syncthreads();  // the stages' barriers are ready
  if (const int warp = uniform(warp_index()); warp < work.plan.scan.warps) {
    ptx::set_register_limit<kLaunchRegisters, kComputeRegisters>();
    if (warp < share.warps) {
      const ScanPlace at(work, share);
      uniform(at.adjoint) ? compute<true>(at, warp) : compute<false>(at, warp);
    }
  } else {
    ptx::set_register_limit<kLaunchRegisters, kProducerRegisters>();
    if (warp == work.plan.scan.warps && ptx::elect_one()) {
      produce(maps, ScanPlace(work, share));
    }
  }
}

}  // namespace

Status launch_scan(const Work& work, const Queue& queue) {
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  const int heads = problem.value_heads;
  const int key_heads = plan.per_channel ? heads : problem.qk_heads;
  ScanMaps maps{};
  // With a write gate of its own, w v waits where U will go.
  DELTARULE_TRY(
      maps.values[0].describe(problem, problem.w.present() ? plan.update : plan.value, heads));
  DELTARULE_TRY(maps.values[1].describe(problem, plan.d_out, heads));
  DELTARULE_TRY(maps.results[0].describe(problem, plan.update, heads));
  DELTARULE_TRY(maps.results[1].describe(problem, plan.d_residual, heads));
  DELTARULE_TRY(maps.key.describe(problem, plan.key, key_heads));
  DELTARULE_TRY(maps.erase.describe(problem, plan.erase, key_heads));
  DELTARULE_TRY(maps.query.describe(problem, plan.query, key_heads));
  const Grid grid{.blocks = dim3(ScanShare::block_count(work)),
                  .threads = static_cast<unsigned>(plan.scan.warps * 32 + kGroupThreads),
                  .shared_bytes = kHopperSharedBytes,
                  .overlaps_prior = true};
  return gpu::launch(scan_with_wgmma, grid, queue, maps, work);
}

}  // namespace deltarule::detail::gpu::backward::sm90
