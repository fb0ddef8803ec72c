// Fetches the next chunk's rows during this chunk's arithmetic. They lie too far apart for the
// hardware to find, and a burst of requests would stall, so a few go out at each of many turns.
#pragma once

#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

class Prefetcher {
 public:
  // `turns` is the number of take_turn calls in a chunk.
  Prefetcher(const TokenStream* const* streams, int heads, int turns) {
    for (int tensor = 0; tensor < TokenStream::kTensors; ++tensor) {
      uintptr_t latest_line = 0;  // heads share gates' lines, and siblings q and k
      const char* latest_row = nullptr;
      for (int head = 0; head < heads; ++head) {
        const TokenRows& rows = streams[head]->tensor(tensor);
        if (rows.count > 0 && rows.first != latest_row) {
          add_lines(rows, latest_line);
        }
        latest_row = rows.first;
      }
    }
    lines_per_turn_ = ceil_div(static_cast<int>(end_ - lines_), ceil_div(turns, kChunkTokens));
  }
  Prefetcher(const Prefetcher&) = delete;

  void aim_at(int64_t first_token, int64_t end_token) {
    next_ = lines_;
    token_ = first_token;
    end_token_ = end_token;
  }

  // A turn ends with its token's last line, which keeps the loop plain.
  DELTARULE_INLINE void take_turn() {
    if (token_ >= end_token_) {
      return;
    }
    const Line* stop = next_ + smaller<int64_t>(lines_per_turn_, end_ - next_);
    for (const Line* line = next_; line != stop; ++line) {
      __builtin_prefetch(reinterpret_cast<void*>(line->address + token_ * line->token_stride), 0,
                         kIntoL2);
    }
    next_ = stop == end_ ? lines_ : stop;
    token_ += stop == end_ ? 1 : 0;
  }

 private:
  // One cache line of one tensor's row.
  struct Line {
    uintptr_t address;
    int64_t token_stride;
  };
  static constexpr int kIntoL2 = 2;  // a chunk's rows would compete for a few sets of the L1 cache
  static constexpr int kMostRowLines = DELTARULE_MAX_HEAD_DIM * sizeof(float) / kCacheLine + 1;

  void add_lines(const TokenRows& rows, uintptr_t& latest_line) {
    const auto first = reinterpret_cast<uintptr_t>(rows.first);
    const uintptr_t last = first + rows.count * element_bytes(rows.dtype) - 1;
    for (uintptr_t line = first / kCacheLine; line <= last / kCacheLine; ++line) {
      if (line != latest_line) {
        *end_++ = {smaller(line * kCacheLine + first % kCacheLine, last), rows.stride_bytes};
      }
      latest_line = line;
    }
  }

  Line lines_[kMostGroupHeads * TokenStream::kTensors * kMostRowLines];
  Line* end_ = lines_;
  const Line* next_ = lines_;
  int64_t token_ = 0;
  int64_t end_token_ = 0;
  int lines_per_turn_ = 0;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
