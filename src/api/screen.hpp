// Screens index data that lies on the host, before anything is written.
#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>
#include <vector>

#include "core/gradients.hpp"
#include "core/indices.hpp"
#include "core/status.hpp"

namespace deltarule::detail {

class HostScreen {
 public:
  // Without `reads_log`, only the index tensors need lie on the host.
  explicit HostScreen(const Problem& problem, bool reads_log = true);

  // Refuses the first fault, unless the problem has `faults`.
  Status check() const;
  // The problem with its table of sequences, for as long as this lives.
  [[nodiscard]] const Problem& problem() const { return problem_; }

  // These write what the kernels have left out, and `faults`.
  void fill_results() const;
  void fill_gradients(const Gradients& gradients, const LayerGradients& layer) const;

 private:
  void find_conflicts();
  void report() const;
  // Calls visit(begin, end) for each run of the batch's rows that no sequence has taken.
  template <typename Visit>
  void for_unclaimed_rows(const Visit& visit) const;

  Problem problem_;
  std::array<std::byte, 16384> room_;  // a decode step of the usual size allocates nothing
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<Sequence> sequences_{&memory_};
  std::pmr::vector<SequenceEntry> table_{&memory_};
};

}  // namespace deltarule::detail
