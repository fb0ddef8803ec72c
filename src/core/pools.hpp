// How a call's state tensors relate to each other.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"

namespace deltarule::detail {

// initial_state, final_state, token_states and checkpoints.
enum StateRole : uint8_t { kInitial, kFinal, kTokens, kCheckpoints };

inline constexpr int kStateRoles = 4;

// On a GPU, slot conflicts are looked for in batches up to this size.
inline constexpr int64_t kMostComparedSequences = 1024;

struct Pools {
  // The columns of core/slot_uses.hpp: the read slot, the write slot, token slots, checkpoint
  // slots.
  int32_t first_final_column = 0;
  int32_t first_token_column = 0;
  int32_t first_checkpoint_column = 0;
  int32_t columns = 0;
  uint8_t ids = 0;  // two bits for each role, equal where the same slot is the same memory
  bool may_conflict = false;
  bool in_place = false;  // initial_state is final_state
  // These are results, which a faulty sequence fills, and not stored states, which it leaves alone.
  bool returns_final_state = false;
  bool returns_token_states = false;

  [[nodiscard]] DELTARULE_SHARED uint32_t id(StateRole role) const {
    return uint32_t{ids} >> (2U * role) & 3U;
  }
};

}  // namespace deltarule::detail
