// Cuts a call into work for the threads.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/work.hpp"

namespace deltarule::detail::cpu {

// Long sequences go to the chunked kernel, and short ones token by token. It allocates only if
// there are long ones.
class Schedule {
 public:
  Schedule(const Problem& problem, deltarule_algorithm algorithm, int32_t threads);

  [[nodiscard]] int32_t workers() const { return workers_; }

  // Indices run over all sequences: short_work returns false for one that is long or skipped.
  [[nodiscard]] int64_t short_work_count() const;
  bool short_work(int64_t index, Work& work) const;

  // Longest first.
  [[nodiscard]] int64_t long_work_count() const;
  [[nodiscard]] HeadGroup long_work(int64_t index) const;
  [[nodiscard]] int32_t long_work_columns() const { return long_columns_; }
  [[nodiscard]] int32_t long_work_heads() const { return long_heads_; }

 private:
  [[nodiscard]] bool is_long(const Sequence& sequence) const;
  [[nodiscard]] int64_t work_per_sequence(int32_t columns, int32_t heads = 1) const;
  [[nodiscard]] Work work_of(int64_t sequence, int64_t index, int32_t columns) const;

  const Problem& problem_;
  bool chunked_;
  bool has_short_ = false;
  std::vector<int64_t> long_sequences_;
  int32_t short_columns_ = 0;
  int32_t long_columns_ = 0;
  int32_t long_heads_ = 1;
  int32_t workers_ = 1;
};

}  // namespace deltarule::detail::cpu
