// Plans a trained layer on a GPU. The forward may save what passes between the convolution, the
// recurrence and the norm; if not, the backward repeats it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/backward_rounds.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail::gpu::backward {

inline constexpr int kLayerThreads = 128;
inline constexpr int kQuad = 4;                   // a thread's neighbouring channels
inline constexpr int kWarpChannels = 32 * kQuad;  // a head that one warp can normalise
inline constexpr int kFilterSums = DELTARULE_MAX_CONV_WIDTH + 1;  // the taps, then the bias

// The blocks of each pass that fit a multiprocessor.
inline constexpr int kConvolutionGradientBlocks = 4;
inline constexpr int kGateBlocks = 8;
inline constexpr int kNormBlocks = 6;

// A block takes some columns of one run of rows, which are counted through the whole batch. There
// are just enough to fill the chip, since each leaves its own part of the weights' gradients.
struct RowRuns {
  int32_t column_blocks = 0;
  int32_t count = 0;
  int32_t rows = 0;  // in each but the last

  [[nodiscard]] DELTARULE_SHARED int64_t blocks() const { return int64_t{count} * column_blocks; }
};

// The forward's stages.
struct LayerStages {
  bool has_unit_keys = false;   // the saved q and k have had the L2 norm
  bool activates_gate = false;  // a pass turns g into log decays
  Problem recurrence;           // from what is saved of the convolution, to what the norm takes
  size_t saved_bytes = 0;
  RowRuns gate_runs, norm_runs;

  // If the recurrence runs. It may read finer q and k than are saved, from the workspace's start.
  size_t fine_key_bytes = 0;
  bool is_fused = false;  // `forward` is that of the whole layer, not of the recurrence
  ForwardPlan forward;

  [[nodiscard]] size_t forward_bytes() const { return fine_key_bytes + forward.workspace_bytes; }
};

// The recurrence as the forward runs it, and the copies that the backward then needs.
Problem forward_recurrence(const LayerStages& stages, void* workspace);
Saves saves_of(const LayerStages& stages);

// [run, quad, head], or for a bias of each channel, [run, head, K].
struct GateParts {
  float* rates = nullptr;
  float* biases = nullptr;
};

struct LayerPlan {
  bool repeats_forward = false;  // up to the recurrence
  bool recurs = false;           // and through it
  // Some wanted gradient lies that far back.
  bool reaches_recurrence = false;
  bool reaches_convolution = false;
  bool reaches_gate = false;
  LayerStages stages;
  Gradients recurrence_gradients;
  Rounds rounds;
  int64_t sharing_norm_blocks = 0;  // for the norm's gradients, where another kernel runs beside
  RowRuns gradient_runs;            // of the convolution
  float* filter_parts = nullptr;    // [run, kFilterSums, C]
  float* norm_parts = nullptr;      // [block, V]
  GateParts gate_parts;
  void* recurrence_workspace = nullptr;
  size_t workspace_bytes = 0;
};

// In q's type: the convolved q, k and v, the norm's input, and the log decays of an activated gate.
int64_t saved_elements(const Problem& problem);

// The workspace is the screen's table, if the problem has indices, and then forward_bytes().
Status plan_saving_forward(const Problem& problem, void* saved, const Chip& chip,
                           deltarule_algorithm algorithm, LayerStages& stages);

// `saved` is null if the forward saved nothing, and `workspace` if only the sizes are wanted.
Status plan_layer(const Problem& problem, const Gradients& gradients, const LayerGradients& layer,
                  void* saved, const Chip& chip, void* workspace, LayerPlan& plan);

}  // namespace deltarule::detail::gpu::backward
