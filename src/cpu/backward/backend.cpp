// Shares groups among threads, and sums the parameters' gradients, which span them.
#include <algorithm>
#include <atomic>
#include <vector>

#include "core/elements.hpp"
#include "cpu/backward.hpp"
#include "cpu/backward/group.hpp"
#include "cpu/threads.hpp"

namespace deltarule::detail::cpu {
namespace {

void sum_parameter(const Problem& problem, const std::vector<double>& terms,
                   const ParameterView& gradient) {
  const int64_t width = gradient.channel_stride != 0 ? problem.key_dim : 1;
  std::vector<double> sums(problem.g.heads * width);
  for (int64_t index = 0; index < std::ssize(terms); ++index) {
    const auto head = static_cast<int32_t>(index / problem.key_dim % problem.value_heads);
    sums[problem.g.head_of(head) * width + index % width] += terms[index];
  }
  for (int64_t index = 0; gradient.present() && index < std::ssize(sums); ++index) {
    store_double(const_cast<void*>(gradient.data), gradient.dtype,
                 index / width * gradient.head_stride + index % width, sums[index]);
  }
}

}  // namespace

Status backward(const Problem& problem, const Gradients& gradients, const Choice& choice,
                const deltarule_context& context) {
  int64_t longest = 0;
  for (int64_t index = 0; index < problem.sequences; ++index) {
    longest = std::max(longest, resolve_sequence(problem, index).length);
  }
  const int64_t groups = problem.sequences * problem.qk_heads;
  const int32_t workers = workers_for(groups, context);
  const size_t scratch_lines = ceil_div(
      DELTARULE_CPU_SELECT(choice.isa, group_scratch_bytes)(problem, longest), sizeof(CacheLine));
  std::vector<CacheLine> scratch(scratch_lines * workers);
  const int64_t terms =
      gradients.wants_parameters() ? int64_t{problem.value_heads} * problem.key_dim : 0;
  std::vector<double> d_a_log(problem.sequences * terms);
  std::vector<double> d_dt_bias(problem.sequences * terms);

  std::atomic<int64_t> next = 0;
  parallel(context, workers, [&](int32_t worker) {
    for (int64_t index = next++; index < groups; index = next++) {
      const int64_t sequence = index / problem.qk_heads;
      const Group group{.sequence_index = sequence,
                        .sequence = resolve_sequence(problem, sequence),
                        .qk_head = static_cast<int32_t>(index % problem.qk_heads),
                        .d_a_log = terms == 0 ? nullptr : &d_a_log[sequence * terms],
                        .d_dt_bias = terms == 0 ? nullptr : &d_dt_bias[sequence * terms]};
      DELTARULE_CPU_SELECT(choice.isa, run_group)
      (problem, gradients, group, &scratch[worker * scratch_lines]);
    }
  });
  sum_parameter(problem, d_a_log, gradients.a_log);
  sum_parameter(problem, d_dt_bias, gradients.dt_bias);
  return {};
}

}  // namespace deltarule::detail::cpu
