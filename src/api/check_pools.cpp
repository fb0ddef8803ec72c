// Works out how the checked state tensors relate to each other.
#include <algorithm>
#include <array>

#include "api/checks.hpp"

namespace deltarule::detail {

std::array<const StateView*, kStateRoles> states_by_role(const Problem& problem) {
  return {&problem.initial_state, &problem.final_state, &problem.token_states,
          &problem.checkpoints};
}

// Regions has made sure that pools with one address are one view.
void relate_pools(Problem& problem) {
  const auto states = states_by_role(problem);
  const Serving& serving = problem.serving;
  Pools& pools = problem.pools;
  for (int role = 1; role < kStateRoles; ++role) {
    int id = 0;
    // The convolution has one pool of histories, whichever pools the states lie in.
    while (id < role && !serving.convolution.state.present() &&
           !(states[id]->present() && states[id]->data == states[role]->data)) {
      ++id;
    }
    pools.ids |= id << (2 * role);
  }
  const bool reads = problem.initial_state.present();
  const bool writes = problem.final_state.present();
  const bool by_slot = problem.read_slots.present() || problem.write_slots.present();
  pools.in_place = reads && writes && problem.initial_state.data == problem.final_state.data;
  pools.returns_final_state = writes && !by_slot && !pools.in_place;
  pools.returns_token_states = problem.token_states.present() && !problem.token_slots.present() &&
                               !serving.resumes_token_state;

  const int64_t stored_tokens = serving.resumes_token_state ? INT32_MAX : problem.tokens;
  const int64_t token_columns =
      problem.token_slots.present() ? std::max(problem.token_slots.columns, 1) : 0;
  const bool write_covers_read = pools.in_place && !problem.write_slots.present();
  pools.first_final_column = reads && !write_covers_read ? 1 : 0;
  pools.first_token_column = pools.first_final_column + (writes ? 1 : 0);
  pools.first_checkpoint_column =
      pools.first_token_column + static_cast<int32_t>(std::min(token_columns, stored_tokens));
  pools.columns = pools.first_checkpoint_column + problem.checkpoint_slots.columns;
  pools.may_conflict =
      problem.sequences > 1 && ((writes && by_slot) || pools.columns > pools.first_token_column);
}

}  // namespace deltarule::detail
