// Which problems the Hopper kernel takes, and how it spreads them over the chip.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "plan/sm90_cost.hpp"

namespace deltarule::detail {

struct Chip;

// Tokens [begin, end) of a sequence.
struct Sm90Segment {
  int32_t sequence;
  int32_t begin;
  int32_t end;
  int32_t boundary;  // its place among the boundary states, or -1 if the sequence is whole
};

struct Sm90Split {
  int32_t sequence;
  int32_t first_boundary;
  int32_t pieces;
};

struct Sm90Counts {
  int32_t segments[2];  // for each shape of block: all for one, and none for the other
  int32_t summaries;
  int32_t splits;
};

struct Sm90Plan {
  // Warpgroups that hold state in each block: 2 for a whole head, 1 for half its value columns.
  int32_t summary_state_groups = 1;
  // If not zero, two blocks share each item, and the first gives this share of its outputs.
  float lead_share = 0;
  bool scheduled = false;  // a first kernel orders the sequences, and splits them if that pays
  sm90::CostModel model;

  // Offsets in the workspace, which starts with Sm90Counts.
  size_t segments_at = 0;
  size_t summaries_at = 0;
  size_t splits_at = 0;
  size_t boundaries_at = 0;
  size_t workspace_bytes = 0;

  [[nodiscard]] bool launches(int32_t state_groups) const {
    return model.outputs[state_groups - 1].items_per_segment > 0;
  }
  [[nodiscard]] bool may_split() const { return model.boundary_capacity > 0; }
};

bool sm90_accepts(const Problem& problem, const Chip& chip);
Sm90Plan plan_sm90(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail
