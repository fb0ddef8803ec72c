// Blocks of a state, in the caller's memory or in scratch, and copies between them.
#pragma once

#include "cpu/simd/vector.hpp"
#include "cpu/work.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// Every key of some value columns. Rows are keys in the [K, V] layout and values in [V, K].
struct StateBlock {
  void* data = nullptr;  // null: absent
  int64_t row_stride = 0;
  int32_t dtype = DELTARULE_F32;
  deltarule_state_layout layout = DELTARULE_STATE_KV;
  const uint32_t* rounding_seed = nullptr;  // as StateView's

  [[nodiscard]] bool present() const { return data != nullptr; }
  [[nodiscard]] bool rows_are_keys() const { return layout == DELTARULE_STATE_KV; }
  [[nodiscard]] StateBlock from_column(int column) const;
};

// The work's columns in `slot` of a pool. Absent if the slot is negative.
StateBlock pool_block(const Problem& problem, const StateView& pool, int64_t slot,
                      const Work& work);

// Converts type and layout. An absent source is zero; an absent target stores nothing.
void copy_state(const StateBlock& source, const StateBlock& target, int keys, int columns);

// The states that a sequence stores on its way: checkpoints, and the state after each token.
class Snapshots {
 public:
  // Starts after `done` tokens.
  Snapshots(const Problem& problem, const Work& work, int64_t done);

  // Whether a state is due by the time that `done` tokens are complete.
  [[nodiscard]] bool due_by(int64_t done) const {
    return problem_.token_states.present() || checkpoint_position_ <= done;
  }

  // Calls save(block) for each place that wants the state after `done` tokens.
  template <typename Save>
  void take(int64_t done, Save save) {
    if (problem_.token_states.present()) {
      save(token_block(done - 1));
    }
    if (checkpoint_position_ == done) {
      save(pool_block(problem_, problem_.checkpoints,
                      checkpoint_slot(problem_, work_.sequence_index, checkpoint_), work_));
      skip_to(done);
    }
  }

  // Passes the checkpoints up to `done` tokens.
  void skip_to(int64_t done);

 private:
  [[nodiscard]] StateBlock token_block(int64_t token) const;

  const Problem& problem_;
  const Work& work_;
  int32_t checkpoint_ = 0;
  int64_t checkpoint_position_ = INT64_MAX;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
