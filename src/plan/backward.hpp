// Chooses the GPU backward's kernels and lays out what they pass to each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/gradients.hpp"
#include "core/sequence.hpp"
#include "plan/backward_layout.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail::gpu::backward {

// bf16 rows of whole, aligned pieces: the caller's tensor if it is like that, else workspace.
struct Rows {
  uint16_t* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t plane_stride = 0;
  int32_t columns = 0;
  bool is_copy = false;  // of an input, and so must be filled first
};

// Where the gradient kernel puts a gate's gradient: in its place, or with `width` numbers for each
// value head, which a later kernel sums.
struct GateTarget {
  TokenView view;
  int32_t width = 0;  // 0: in its place
};

struct ScanPlan {
  int32_t keys = 0;  // the key channels in a stage, or 0 if they stay in global memory
  int32_t warps = 0;
  int32_t stages = 0;
  // A packed batch has spare blocks, so that its longest sequence can take twice as many, each half
  // as wide. It does if it has more than this share of the tokens; 0 is never.
  float halving_share = 0;
};

// Arrays of records are [chunk slot, value head].
struct Plan {
  bool borrows_gradients = true;  // an input: false if some of their rows are already written
  int32_t planes = 1;
  bool per_channel = false;
  int32_t key_blocks = 0;
  int32_t value_blocks = 0;
  bool wgmma = false;          // takes Hopper's kernels
  int32_t stretch_chunks = 1;  // between two kept states: 1, or 2 for Hopper's scalar gates
  int32_t spans = 0;           // parts of the channels, each with its own terms of a scalar gate
  int32_t item_units = 0;      // spans of all the value heads that share a q/k head
  int32_t gradient_stages = 0;
  int64_t chunk_slots = 0;
  ScanPlan scan;
  size_t workspace_bytes = 0;

  // Packed batches only. The scans start the longest sequences first, since those set their time.
  Chunk* chunks = nullptr;
  int32_t* sequence_order = nullptr;  // and after them, whether the first is halved
  // With per-channel gates the first three are decayed, and have a row for each value head.
  Rows query, key, erase, value, d_out;
  Rows update, d_residual;  // U and dR; if `wgmma`, dR is times a scalar beta
  std::byte* inverses = nullptr;
  std::byte* attention = nullptr;
  float* scan_scales = nullptr;
  TokenGates* gates = nullptr;
  std::byte* states = nullptr;  // S before each stretch: [value block, key block] of packed blocks
  std::byte* adjoints = nullptr;  // dS after it

  // Without `wgmma`: dq and dk before the L2 norm's part. Under it they are fp32.
  TokenView d_query, d_key;
  GateTarget d_g, d_beta, d_w;
  int32_t parameter_parts = 0;  // in a record of either of these
  float* d_a_log = nullptr;
  float* d_dt_bias = nullptr;

  // Follows `chunks`. Stretches of two chunks, then those of one, then -1 for each unused one.
  [[nodiscard]] DELTARULE_SHARED int32_t* stretch_order() const {
    return reinterpret_cast<int32_t*>(chunks + chunk_slots);
  }
  [[nodiscard]] DELTARULE_SHARED int64_t state_bytes() const {
    return int64_t{key_blocks} * value_blocks * planes * kBlockBytes;
  }
  [[nodiscard]] DELTARULE_SHARED int32_t scan_scale_count() const {
    return static_cast<int32_t>(sizeof(ScanScales) / sizeof(float)) + key_blocks * kBlock;
  }
};

// An absent view gives rows without data.
Rows rows_in_place(const TokenView& view, int32_t columns);

const char* kernel_name(const Plan& plan);

// `workspace` may be null if only the sizes are wanted.
Status make_plan(const Problem& problem, const Gradients& gradients, const Chip& chip,
                 void* workspace, Plan& plan);

}  // namespace deltarule::detail::gpu::backward
