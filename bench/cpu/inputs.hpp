// A row's seeded inputs, and the check of a result against the float64 recurrence.
#pragma once

#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "row.hpp"

namespace deltarule::bench {

class Inputs {
 public:
  explicit Inputs(const Row& row);

  // The call on one of the state_count() states.
  [[nodiscard]] deltarule_args args(int64_t state = 0) const;
  [[nodiscard]] int64_t state_count() const { return state_count_; }
  [[nodiscard]] std::span<float> states() const;

  // Restores the first state, and poisons the output.
  void reset();
  // Of the first head's output, after reset() and one call.
  [[nodiscard]] double error_of(const void* output) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  deltarule_tensor allocate(int32_t dtype, const std::vector<int64_t>& shape, int64_t copies = 1);
  deltarule_tensor uniform(int32_t dtype, const std::vector<int64_t>& shape, float low, float high);
  void find_expected();

  std::vector<std::unique_ptr<void, Free>> memory_;
  deltarule_args args_{};
  deltarule_tensor expected_{};
  int64_t state_count_;
  float magnitude_;
};

}  // namespace deltarule::bench
