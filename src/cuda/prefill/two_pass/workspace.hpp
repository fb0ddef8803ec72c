// What the kernels of the two-pass prefill hand to one another, and how each is started.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "cuda/backend.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

enum KeyOperand : uint8_t { kQueries, kErasingKeys, kWritingKeys };

DELTARULE_SHARED Piece piece_of(int32_t sequence, int32_t number, int32_t ways, int32_t tokens) {
  return {sequence, number * tokens, (number + 1) * tokens, ways - 1 - number};
}

// What the scan's blocks take. Where nothing is cut, each sequence is one piece.
struct Pieces {
  Piece* table = nullptr;  // if null, every sequence has `ways` pieces of `tokens`
  Divisor ways;
  int32_t tokens = 0;
  int32_t count = 0;  // an upper bound if they are listed
  PieceModel model;
  StateView summaries;  // [N, M] of each cut piece but a sequence's last
  StateView starts;     // of each cut piece

  [[nodiscard]] DELTARULE_SHARED Piece at(int32_t index) const {
    if (table != nullptr) {
      return table[index];
    }
    return piece_of(static_cast<int32_t>(ways.quotient(index)),
                    static_cast<int32_t>(ways.remainder(index)), static_cast<int32_t>(ways.value()),
                    tokens);
  }
};

struct Workspace {
  ScanShape scan;
  int32_t chunks = 0;
  int32_t siblings = 1;
  int32_t team = 1;
  std::byte* records = nullptr;      // [chunk, head]
  ChunkRows* chunk_table = nullptr;  // null if the plan is not indexed
  int32_t* first_chunks = nullptr;   // of each sequence

  // The rows that meet the state. A scalar decay commutes with the products, so these are then the
  // caller's own k and q or their planes, and `writing_keys` is absent: it equals `erasing_keys`.
  TokenView erasing_keys;  // k (times a per-channel beta), decayed from the chunk's start
  TokenView queries;       // q, decayed from the chunk's start
  TokenView writing_keys;  // k, decayed to the chunk's end

  // The slab scan takes fp32 rows from here instead: [chunk, head, operand, slab].
  SplitSlab* slabs = nullptr;
  int32_t chunk_slabs = 0;

  // A scan's start runs from a cold instruction cache, so it divides by these.
  Divisor slices;
  Divisor value_heads;
  HeadMap key_head;  // of all three operands
  HeadMap write_gate_head;

  Pieces pieces;

  [[nodiscard]] DELTARULE_SHARED KeyOperand last_operand() const {
    return writing_keys.present() ? kWritingKeys : kErasingKeys;
  }
  [[nodiscard]] DELTARULE_SHARED const TokenView& rows_of(KeyOperand operand) const {
    const TokenView& keys = operand == kErasingKeys ? erasing_keys : writing_keys;
    return operand == kQueries ? queries : keys;
  }
  [[nodiscard]] DELTARULE_SHARED SplitSlab* split_slabs(int32_t chunk, int32_t value_head,
                                                        KeyOperand operand) const {
    const int32_t row = queries.head_of(value_head) * (last_operand() + 1) + operand;
    return slabs + int64_t{chunk} * chunk_slabs + row * scan.key_groups;
  }
};

Status launch_list_chunks(const Problem& problem, const Workspace& workspace, const Queue& queue);

template <typename Element>
Status launch_prepare(const Problem& problem, const Workspace& workspace, const Queue& queue);

Status launch_chain(const Problem& problem, const Pieces& pieces, const Queue& queue);

namespace sm80 {
// Summarises the pieces instead if the workspace's scan does.
template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue);
}  // namespace sm80

namespace sm90 {
template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
