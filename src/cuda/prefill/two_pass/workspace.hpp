// What the three kernels of the two-pass prefill hand to one another, and how each is started.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/backend.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

struct Workspace {
  ScanShape scan;
  int32_t chunks = 0;
  int32_t siblings = 1;
  std::byte* records = nullptr;      // [chunk, head]
  ChunkRows* chunk_table = nullptr;  // null if the plan is not indexed
  int32_t* first_chunks = nullptr;   // of each sequence

  // The rows that meet the state. A scalar decay commutes with the products, so these are then the
  // caller's own k and q or their planes, and `writing_keys` is absent: it equals `erasing_keys`.
  TokenView erasing_keys;  // k (times a per-channel beta), decayed from the chunk's start
  TokenView queries;       // q, decayed from the chunk's start
  TokenView writing_keys;  // k, decayed to the chunk's end
};

Status launch_list_chunks(const Problem& problem, const Workspace& workspace, const Queue& queue);

template <typename Element>
Status launch_prepare(const Problem& problem, const Workspace& workspace, const Queue& queue);

namespace sm80 {
template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue);
}

namespace sm90 {
template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
