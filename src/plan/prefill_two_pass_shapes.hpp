// The shapes of the two-pass prefill's scans: what a block holds, and how its shared memory lies.
#pragma once

#include "plan/chip.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kFloatBytes = sizeof(float);

template <typename Integer>
Integer round_up(Integer count, Integer unit) {
  return ceil_div(count, unit) * unit;
}

bool is_indexed(const Problem& problem);
int64_t chunk_bound(const Problem& problem);

ScanShape split_keys(const Problem& problem);
ScanShape with_strips(const Problem& problem, int32_t strips, bool summarises = false);
bool suits_slabs(const Problem& problem);
ScanShape with_slabs(const Problem& problem, int32_t strips);
bool suits_wgmma(const Problem& problem);
// For sequences that stay whole. `hopper` allows the wgmma scan.
ScanShape choose_scan(const Problem& problem, const Chip& chip, bool hopper);

}  // namespace deltarule::detail::gpu::prefill::two_pass
