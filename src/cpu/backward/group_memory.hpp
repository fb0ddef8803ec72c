// One thread's scratch memory in the backward.
#pragma once

#include "cpu/backward/stretch_sums.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

inline constexpr int kStretchChunks = kStretch / kChunkTokens;

// The part whose size is fixed. The states follow it.
struct Scratch {
  Replay replays[kStretchChunks];
  ChunkGradients gradients;
  StretchSums sums;
};

// Offsets are in floats from the end of Scratch.
class StatePlaces {
 public:
  explicit StatePlaces(const Problem& problem)
      : shape_(problem), siblings_(problem.value_heads / problem.qk_heads) {}

  // The state before a later chunk of a stretch, from 1 on.
  [[nodiscard]] int64_t replayed(int chunk) const { return (chunk - 1) * shape_.floats(); }
  [[nodiscard]] int64_t adjoint(int sibling) const {
    return replayed(kStretchChunks) + sibling * shape_.floats();
  }
  // The state before a stretch, which its U follows.
  [[nodiscard]] int64_t kept(int64_t stretch, int sibling) const {
    return adjoint(siblings_) + (stretch * siblings_ + sibling) * kept_floats();
  }
  [[nodiscard]] int64_t kept_update(int64_t stretch, int sibling, int chunk) const {
    return kept(stretch, sibling) + shape_.floats() + int64_t{chunk} * kChunkTokens * shape_.values;
  }
  [[nodiscard]] int64_t kept_floats() const {
    return shape_.floats() + int64_t{kStretch} * shape_.values;
  }

 private:
  KeyStrips shape_;
  int siblings_;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
