// The unit of work, and the kernels that each instruction set provides for it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"
#include "cpu/isa.hpp"
#include "cpu/threads.hpp"

namespace deltarule::detail::cpu {

// A short chunk adds the least arithmetic, and a CPU needs no more rows to fill its multipliers.
inline constexpr int kChunkTokens = 8;

// Heads are split at multiples of this many value columns, which every tile width divides.
inline constexpr int kColumnUnit = 32;

// The unit of scratch memory.
struct alignas(64) CacheLine {
  std::byte bytes[64];
};

// Some value columns of one head of one sequence. Columns never mix, so a column's bits do not
// depend on how its head is split.
struct Work {
  int64_t sequence_index = 0;
  Sequence sequence;
  int32_t head = 0;
  int32_t first_column = 0;
  int32_t columns = 0;
};

// Neighbouring heads' rows share pages, so the chunked kernel advances a few heads together: one
// head alone would need a new page translation for every row.
inline constexpr int kMostGroupHeads = 4;

// The same columns of `heads` consecutive heads. With scalar gates they are counted, `first.head`
// too, in the order that puts the value heads of one q/k head side by side.
struct HeadGroup {
  Work first;
  int32_t heads = 1;
};

class Schedule;

// Some of a schedule's short work: token by token, on the stack.
DELTARULE_CPU_DECLARE(void run_recurrent(const Problem& problem, const Schedule& schedule,
                                         Range indices))

// Whole chunks, then the remaining tokens as run_recurrent does them. `scratch` holds
// chunked_scratch_bytes and starts on a cache line.
DELTARULE_CPU_DECLARE(void run_chunked(const Problem& problem, const HeadGroup& group,
                                       void* scratch))
DELTARULE_CPU_DECLARE(size_t chunked_scratch_bytes(int32_t key_dim, int32_t columns, int32_t heads))

}  // namespace deltarule::detail::cpu
