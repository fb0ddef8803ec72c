// Turns the caller's arguments into a Problem, or refuses them. Each step adds the tensors that it
// has checked to `regions`, and relies on the steps before it.
#pragma once

#include "api/regions.hpp"
#include "api/tensor_checks.hpp"
#include "core/problem.hpp"

namespace deltarule::detail {

// The options, q, k, v, the gates and cu_seqlens.
Status check_tokens(const deltarule_args& args, Problem& problem, Regions& regions);
// `out` and `faults`.
Status check_results(const deltarule_args& args, Problem& problem, Regions& regions);
Status check_faults(const deltarule_args& args, Problem& problem, Regions& regions);
// Every state, and the indices into their pools.
Status check_states(const deltarule_args& args, Problem& problem, Regions& regions);

// `types`, or any float type if the call is for the reference.
inline TypeSet allowed_types(const deltarule_args& args, TypeSet types) {
  return args.algorithm == DELTARULE_ALGORITHM_REFERENCE ? kReferenceTypes : types;
}

// A tensor shaped as the states are: [slots, HV, K, V] in the problem's layout.
Status check_pool(const char* name, const deltarule_tensor& tensor, TypeSet types, Axis slots,
                  const Problem& problem);

}  // namespace deltarule::detail
