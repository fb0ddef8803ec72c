// Fetches the next chunk's rows during this chunk's arithmetic. They lie too far apart for the
// hardware to find, and a burst of requests would stall, so a few go out at each of many turns.
#pragma once

#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

class Prefetcher {
 public:
  // One cache line of one tensor's row.
  struct Line {
    uintptr_t address;
    int64_t token_stride;
  };
  static constexpr int kMostLines = 7 * (DELTARULE_MAX_HEAD_DIM * 4 / kCacheLine + 1);

  // `lines` has room for kMostLines. `turns` is the number of take_turn calls in a chunk.
  Prefetcher(const TokenStream& stream, int turns, Line* lines)
      : begin_(lines), end_(lines), next_(lines) {
    stream.for_each_tensor([&](const TokenRows& rows) {
      const auto first = reinterpret_cast<uintptr_t>(rows.first);
      const uintptr_t last = first + rows.count * element_bytes(rows.dtype) - 1;
      for (uintptr_t line = first / kCacheLine; line <= last / kCacheLine; ++line) {
        *end_++ = {smaller(first + (line - first / kCacheLine) * kCacheLine, last),
                   rows.stride_bytes};
      }
    });
    lines_per_turn_ = ceil_div(static_cast<int>(end_ - begin_) * kChunkTokens, turns);
  }

  void aim_at(int64_t first_token, int64_t end_token) {
    next_ = begin_;
    token_ = first_token;
    end_token_ = end_token;
  }

  DELTARULE_INLINE void take_turn() {
    for (int line = 0; line < lines_per_turn_ && token_ < end_token_; ++line) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): only a hint
      __builtin_prefetch(reinterpret_cast<void*>(next_->address + token_ * next_->token_stride));
      if (++next_ == end_) {
        next_ = begin_;
        ++token_;
      }
    }
  }

 private:
  const Line* begin_;
  Line* end_;
  const Line* next_;
  int64_t token_ = 0;
  int64_t end_token_ = 0;
  int lines_per_turn_ = 0;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
