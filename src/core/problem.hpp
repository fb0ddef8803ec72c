// The one checked description of a call. Kernels take it by value and trust its shapes; only the
// contents of index tensors remain to be checked, which core/sequence.hpp does.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "core/serving.hpp"
#include "core/views.hpp"

namespace deltarule::detail {

// The compile-time policy of the kernels. DeltaNet is kScalar with `g` absent.
enum class Variant : uint8_t {
  kScalar,        // GDN: scalar g and beta
  kChannelDecay,  // KDA: per-channel g, scalar beta
  kChannelGates,  // GDN-2: per-channel beta and w; g is per channel, scalar or absent
};

struct Problem {
  int64_t batch = 0;      // B
  int64_t tokens = 0;     // T: of each sequence if dense, of all together if packed
  int64_t sequences = 0;  // N
  int32_t qk_heads = 0;
  int32_t value_heads = 0;
  int32_t key_dim = 0;
  int32_t value_dim = 0;
  Variant variant = Variant::kScalar;
  deltarule_state_layout state_layout = DELTARULE_STATE_KV;

  TokenView q, k, v, g, beta, w, out;
  IndexView cu_seqlens;
  int64_t stepped_length = -1;  // sequences up to this long are left to the step kernel

  StateView initial_state, final_state;
  IndexView read_slots, write_slots, has_initial_state;
  int64_t padding_slot = -1;

  StateView token_states;
  IndexView token_slots;
  int64_t token_state_stride = 0;  // between tokens, where token_states has that axis
  int64_t token_state_count = 0;   // D

  StateView checkpoints;
  IndexView checkpoint_positions, checkpoint_slots;

  deltarule_gate_activation gate_activation = DELTARULE_GATE_LOG_DECAY;
  deltarule_beta_activation beta_activation = DELTARULE_BETA_IDENTITY;
  ParameterView a_log, dt_bias;  // indexed by g's head
  float gate_lower_bound = 0;
  float gate_cap = __builtin_huge_valf();
  float state_limit = 0;  // 0: no clamp
  double scale = 1;
  bool l2_norm = false;
  bool invariant = false;

  int32_t* faults = nullptr;

  bool has_serving = false;  // the call has drafts or a layer
  Serving serving;
};

inline constexpr double kL2NormEpsilon = 1e-6;

}  // namespace deltarule::detail
