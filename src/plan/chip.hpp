// What the planners may know about a GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "deltarule/deltarule.h"

namespace deltarule::detail {

inline constexpr int32_t kLeastSharedBytes = 99 * 1024;  // of any GPU from sm_80 on
inline constexpr int32_t kFewestMultiprocessors = 2;     // for a cluster
inline constexpr int32_t kHopperSharedBytes = 227 * 1024;

// A feature counts only if the code that the GPU runs was compiled with it.
struct Chip {
  int32_t multiprocessors = 0;
  int32_t shared_bytes = 0;        // the most that one block can opt in to
  bool has_clusters = false;       // and mbarriers that count bytes
  bool overlaps_launches = false;  // a kernel can start while the one before it ends
  bool has_wgmma = false;          // and TMA, and kHopperSharedBytes
};

// The chip as a call may use it.
inline Chip limited(Chip chip, const deltarule_context& context) {
  if (context.shared_bytes > 0) {
    chip.shared_bytes = std::min(chip.shared_bytes, context.shared_bytes);
  }
  if (context.multiprocessors > 0 && context.multiprocessors < chip.multiprocessors) {
    chip.multiprocessors = static_cast<int32_t>(context.multiprocessors);
  }
  if (context.isa == DELTARULE_ISA_SM80) {
    return {.multiprocessors = chip.multiprocessors, .shared_bytes = chip.shared_bytes};
  }
  chip.has_wgmma = chip.has_wgmma && chip.shared_bytes >= kHopperSharedBytes;
  return chip;
}

}  // namespace deltarule::detail
