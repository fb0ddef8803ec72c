// How the backward holds a state or its gradient: transposed, in strips of one register tile of
// keys. Most of its products sum over values, and they then read a strip from start to end.
#pragma once

#include "cpu/state.hpp"
#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

class KeyStrips {
 public:
  explicit KeyStrips(const Problem& problem)
      : keys(round_up(problem.key_dim, kPadding)),
        values(round_up(problem.value_dim, kPadding)),
        problem_(problem) {}

  // Spare rows keep one value's place in different strips out of the same cache set.
  [[nodiscard]] int64_t strip_rows() const { return values + kLanes / 4; }
  // `key` is the first of a strip.
  [[nodiscard]] int64_t offset(int64_t key, int64_t value = 0) const {
    return key * strip_rows() + value * kTileColumns;
  }
  [[nodiscard]] int64_t floats() const { return offset(round_up(keys, kTileColumns)); }

  // These two leave the padding alone.
  void read(const StateBlock& source, float* state) const {
    for (int key = 0; key < problem_.key_dim; key += kTileColumns) {
      copy_state(transposed(source).from_column(key), {state + offset(key), kTileColumns},
                 problem_.value_dim, width(key));
    }
  }
  void write(float* state, const StateBlock& target) const {
    for (int key = 0; key < problem_.key_dim; key += kTileColumns) {
      copy_state({state + offset(key), kTileColumns}, transposed(target).from_column(key),
                 problem_.value_dim, width(key));
    }
  }

  const int keys;  // both padded
  const int values;

 private:
  // The same memory, with keys for its columns.
  static StateBlock transposed(StateBlock block) {
    block.layout = block.rows_are_keys() ? DELTARULE_STATE_VK : DELTARULE_STATE_KV;
    return block;
  }
  [[nodiscard]] int width(int key) const { return smaller(kTileColumns, problem_.key_dim - key); }

  const Problem& problem_;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
