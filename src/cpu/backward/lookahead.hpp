// What the backward fetches during a chunk's arithmetic, a little at each of many turns.
#pragma once

#include "cpu/prefetch.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// Some of one head's tensors.
class RowFetcher {
 public:
  RowFetcher(const Problem& problem, const Work& work, int turns)
      : problem_(problem), work_(work), prefetcher_(turns) {}

  void add(const TokenView& view, int channels) {
    prefetcher_.add(TokenRows(view, work_, 0, view.per_channel ? channels : 1));
  }
  void add_key_side() {
    for (const TokenView* view : {&problem_.q, &problem_.k, &problem_.g, &problem_.beta}) {
      add(*view, problem_.key_dim);
    }
  }
  void add_value_side() {
    add(problem_.v, problem_.value_dim);
    add(problem_.w, problem_.value_dim);
  }

  // A chunk outside the sequence fetches nothing.
  void aim_at_chunk(int64_t first) {
    prefetcher_.aim_at(first,
                       first < 0 ? first : smaller(first + kChunkTokens, work_.sequence.length));
  }
  DELTARULE_INLINE void take_turn() { prefetcher_.take_turn(); }

 private:
  const Problem& problem_;
  const Work work_;
  Prefetcher prefetcher_;
};

// Part of what the first sweep keeps, which is too much for the L2 cache.
class KeptFetcher {
 public:
  explicit KeptFetcher(int turns) : turns_(turns) {}

  void aim_at(const float* first, int64_t floats) {
    first_ = first;
    floats_ = floats;
    done_ = 0;
    floats_per_turn_ = (floats / kLineFloats / turns_ + 1) * kLineFloats;
  }

  DELTARULE_INLINE void take_turn() {
    const int64_t end = smaller(done_ + floats_per_turn_, floats_);
    for (; done_ < end; done_ += kLineFloats) {
      __builtin_prefetch(first_ + done_, 0, kIntoL2);
    }
  }

 private:
  static constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

  int turns_;
  const float* first_ = nullptr;
  int64_t floats_ = 0;
  int64_t done_ = 0;
  int64_t floats_per_turn_ = 0;
};

struct Lookahead {
  // `turns` is the number of take_turn calls in a chunk.
  Lookahead(const Problem& problem, const Work& work, const Work& next_work, int turns)
      : next_chunk(problem, work, turns), next_stretch(problem, next_work, turns), kept(turns) {}

  DELTARULE_INLINE void take_turn() {
    next_chunk.take_turn();
    next_stretch.take_turn();
    kept.take_turn();
  }

  RowFetcher next_chunk;
  RowFetcher next_stretch;  // the second sweep reads its key side all at once
  KeptFetcher kept;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
