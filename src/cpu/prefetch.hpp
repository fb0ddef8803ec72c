// Fetches the next chunk's rows during this chunk's arithmetic. They lie too far apart for the
// hardware to find, and a burst of requests would stall, so a few go out at each of many turns.
// They go into the L2 cache, because they would compete for a few sets of the L1.
#pragma once

#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

class Prefetcher {
 public:
  // `turns` is the number of take_turn calls in a chunk.
  explicit Prefetcher(int turns) : turns_(turns) {}
  Prefetcher(const Prefetcher&) = delete;

  // There is room for the streams of kMostGroupHeads heads, or as many single tensors.
  void add(const TokenStream* const* streams, int heads) {
    for (int tensor = 0; tensor < TokenStream::kTensors; ++tensor) {
      uintptr_t latest_line = 0;  // heads share gates' lines, and siblings q and k
      const char* latest_row = nullptr;
      for (int head = 0; head < heads; ++head) {
        const TokenRows& rows = streams[head]->tensor(tensor);
        if (rows.first != latest_row) {
          add_lines(rows, latest_line);
        }
        latest_row = rows.first;
      }
    }
  }
  void add(const TokenRows& rows) {
    uintptr_t latest_line = 0;
    add_lines(rows, latest_line);
  }

  void aim_at(int64_t first_token, int64_t end_token) {
    lines_per_turn_ = ceil_div(static_cast<int>(end_ - lines_), turns_);
    next_ = first_token < end_token ? lines_ : end_;
    first_token_ = first_token;
    end_token_ = end_token;
  }

  // A turn takes a line of every token. Each lies in its own page, so their translations overlap.
  DELTARULE_INLINE void take_turn() {
    const Line* stop = next_ + smaller<int64_t>(lines_per_turn_, end_ - next_);
    for (; next_ != stop; ++next_) {
      for (int64_t token = first_token_; token < end_token_; ++token) {
        __builtin_prefetch(reinterpret_cast<void*>(next_->address + token * next_->token_stride), 0,
                           kIntoL2);
      }
    }
  }

 private:
  // One cache line of one tensor's row.
  struct Line {
    uintptr_t address;
    int64_t token_stride;
  };
  static constexpr int kMostRowLines = DELTARULE_MAX_HEAD_DIM * sizeof(float) / kCacheLine + 1;

  void add_lines(const TokenRows& rows, uintptr_t& latest_line) {
    if (rows.count == 0) {
      return;
    }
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
  int64_t first_token_ = 0;
  int64_t end_token_ = 0;
  int turns_;
  int lines_per_turn_ = 0;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
