#include "cpu/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace deltarule::detail::cpu {
namespace {

// A thread is worth waking for this many updates of a state element: a few microseconds.
constexpr double kUpdatesPerWorker = 32768;

// The largest part of a state that a thread holds at once: it stays in the L2 cache.
constexpr int32_t kMostStateFloats = 65536;

// Each part of a head prepares the queries and keys again, at the cost of about this many columns.
constexpr int32_t kRepeatedColumns = 12;

// About what a group gains over single heads.
constexpr double kGroupImbalance = 1.07;

// The tokens of some sequences.
struct Load {
  double total = 0;
  double longest = 0;

  void add(int64_t length) {
    const double cost = std::max(static_cast<double>(length), 1.0);  // an empty one copies a state
    total += cost;
    longest = std::max(longest, cost);
  }
};

// The width of a head's parts with which the slowest thread finishes first.
int32_t part_columns(const Problem& problem, const Load& load, int32_t workers) {
  const double heads = problem.value_heads * load.total / std::max(load.longest, 1.0);
  const int32_t units = ceil_div(problem.value_dim, kColumnUnit);
  int32_t best = kColumnUnit;
  double best_time = std::numeric_limits<double>::infinity();
  for (int32_t parts = 1; parts <= units; ++parts) {
    const int32_t columns = ceil_div(units, parts) * kColumnUnit;
    const double rounds = std::ceil(heads * ceil_div(problem.value_dim, columns) / workers);
    const double time = rounds * (columns + kRepeatedColumns);
    if (time < best_time && columns * problem.key_dim <= kMostStateFloats) {
      best = columns;
      best_time = time;
    }
  }
  return best;
}

// The most heads in a group that leave the threads evenly loaded.
int32_t group_heads(const Problem& problem, const Load& load, int32_t columns, int32_t workers) {
  const double sequences = load.total / std::max(load.longest, 1.0);
  const auto time = [&](int32_t heads) {
    const double groups = sequences * ceil_div(problem.value_heads, heads);
    return heads * std::ceil(groups * ceil_div(problem.value_dim, columns) / workers);
  };
  int32_t heads = std::min(kMostGroupHeads, kMostStateFloats / (columns * problem.key_dim));
  while (heads > 1 && time(heads) > kGroupImbalance * time(1)) {
    --heads;
  }
  return heads;
}

}  // namespace

Schedule::Schedule(const Problem& problem, deltarule_algorithm algorithm, int32_t threads)
    : problem_(problem), chunked_(algorithm == DELTARULE_ALGORITHM_CHUNKED) {
  Load short_load;
  Load long_load;
  for (int64_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    if (is_long(sequence)) {
      long_sequences_.push_back(index);
      long_load.add(sequence.length);
    } else if (!sequence.skipped) {
      has_short_ = true;
      short_load.add(sequence.length);
    }
  }
  if (problem.cu_seqlens.present()) {
    std::ranges::sort(long_sequences_, std::greater{}, [&](int64_t index) {
      return problem.cu_seqlens.at(index + 1) - problem.cu_seqlens.at(index);
    });
  }
  const double updates = (short_load.total + long_load.total) * problem.value_heads *
                         problem.key_dim * problem.value_dim;
  workers_ = static_cast<int32_t>(std::clamp<double>(updates / kUpdatesPerWorker, 1, threads));
  short_columns_ = part_columns(problem, short_load, workers_);
  long_columns_ = part_columns(problem, long_load, workers_);
  long_heads_ = group_heads(problem, long_load, long_columns_, workers_);
  workers_ = static_cast<int32_t>(
      std::clamp<int64_t>(short_work_count() + long_work_count(), 1, workers_));
}

bool Schedule::is_long(const Sequence& sequence) const {
  return chunked_ && !sequence.skipped && sequence.length >= kChunkTokens;
}

int64_t Schedule::work_per_sequence(int32_t columns, int32_t heads) const {
  return int64_t{ceil_div(problem_.value_heads, heads)} * ceil_div(problem_.value_dim, columns);
}

Work Schedule::work_of(int64_t sequence, int64_t index, int32_t columns) const {
  const int32_t parts = ceil_div(problem_.value_dim, columns);
  const auto first_column = static_cast<int32_t>(index % parts * columns);
  return {sequence, resolve_sequence(problem_, sequence), static_cast<int32_t>(index / parts),
          first_column, std::min(columns, problem_.value_dim - first_column)};
}

int64_t Schedule::short_work_count() const {
  return has_short_ ? problem_.sequences * work_per_sequence(short_columns_) : 0;
}

bool Schedule::short_work(int64_t index, Work& work) const {
  const int64_t each = work_per_sequence(short_columns_);
  work = work_of(index / each, index % each, short_columns_);
  return !work.sequence.skipped && !is_long(work.sequence);
}

int64_t Schedule::long_work_count() const {
  return static_cast<int64_t>(long_sequences_.size()) *
         work_per_sequence(long_columns_, long_heads_);
}

HeadGroup Schedule::long_work(int64_t index) const {
  const int64_t each = work_per_sequence(long_columns_, long_heads_);
  Work first = work_of(long_sequences_[index / each], index % each, long_columns_);
  first.head *= long_heads_;
  return {first, std::min(long_heads_, problem_.value_heads - first.head)};
}

}  // namespace deltarule::detail::cpu
