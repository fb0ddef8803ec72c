// The one checked description of a call. Kernels take it by value and trust its shapes; only the
// contents of index tensors remain to be screened, by the rules of core/indices.hpp.
#pragma once

#include <cstdint>

#include "core/faults.hpp"
#include "core/host_device.hpp"
#include "core/pools.hpp"
#include "core/serving.hpp"
#include "core/views.hpp"

namespace deltarule::detail {

// The compile-time policy of the kernels. DeltaNet is kScalar with `g` absent.
enum class Variant : uint8_t {
  kScalar,        // GDN: scalar g and beta
  kChannelDecay,  // KDA: per-channel g, scalar beta
  kChannelGates,  // GDN-2: per-channel beta and w; g is per channel, scalar or absent
};

// A sequence as the screen leaves it. A negative length means skipped.
struct alignas(16) SequenceEntry {
  int32_t first_row;
  int32_t length;
  int32_t read_slot;
  int32_t write_slot;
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
  const SequenceEntry* screened = nullptr;  // [N], once the indices have been screened
  int64_t stepped_length = -1;  // screened sequences up to this long are left to a decode kernel

  StateView initial_state, final_state;
  IndexView read_slots, write_slots, has_initial_state;
  int64_t padding_slot = -1;

  StateView token_states;
  IndexView token_slots;
  int64_t token_state_stride = 0;  // between tokens, where token_states has that axis
  int64_t token_state_count = 0;   // D

  StateView checkpoints;
  IndexView checkpoint_positions, checkpoint_slots;
  Pools pools;

  deltarule_gate_activation gate_activation = DELTARULE_GATE_LOG_DECAY;
  deltarule_beta_activation beta_activation = DELTARULE_BETA_IDENTITY;
  ParameterView a_log, dt_bias;  // indexed by g's head
  float gate_lower_bound = 0;
  float gate_cap = __builtin_huge_valf();
  float state_limit = 0;  // 0: no clamp
  double scale = 1;
  bool l2_norm = false;
  bool invariant = false;
  bool single_decay = false;       // only a first token decays; the batch is dense, and g scalar
  bool overwrites_values = false;  // v is out, so only the block that writes a row may read it

  int32_t* faults = nullptr;
  Alarm* alarm = nullptr;  // takes a GPU's faults where `faults` is null

  Serving serving;

  // Memory must be read to learn where a sequence lies, or whether it is sound.
  [[nodiscard]] bool has_indices() const {
    return cu_seqlens.present() || read_slots.present() || write_slots.present() ||
           has_initial_state.present() || token_slots.present() || checkpoints.present() ||
           serving.has_drafts();
  }
};

inline constexpr double kL2NormEpsilon = 1e-6;
// exp(a_log) is held to this, so that it stays finite in fp32 and 0 times it is 0.
inline constexpr float kLargestGateRate = 1e34F;

}  // namespace deltarule::detail
