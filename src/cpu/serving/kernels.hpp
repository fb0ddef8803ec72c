// The serving kernels that each instruction set provides.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/drafts.hpp"
#include "cpu/isa.hpp"

namespace deltarule::detail::cpu {

struct DraftWork {
  int64_t sequence_index = 0;
  Sequence sequence;
  int32_t head = 0;
  LogStep log;
};

// `scratch` holds draft_scratch_floats and starts on a cache line.
DELTARULE_CPU_DECLARE(void run_draft_head(const Problem& problem, const DraftWork& work,
                                          float* scratch))
DELTARULE_CPU_DECLARE(size_t draft_scratch_floats(const Problem& problem))

// The channels of one head: `head` counts q's heads, then k's, then v's.
DELTARULE_CPU_DECLARE(void convolve_head(const Problem& problem, int64_t index, int32_t head,
                                         const Problem& convolved))

// Items count (batch, token, head), the head changing fastest.
DELTARULE_CPU_DECLARE(void gate_rows(const Problem& problem, int64_t begin, int64_t end))

}  // namespace deltarule::detail::cpu
