// Turns the caller's arguments into a Problem, or refuses them. Each step adds the tensors that it
// has checked to `regions`, and relies on the steps before it.
#pragma once

#include <array>

#include "api/regions.hpp"
#include "api/tensor_checks.hpp"
#include "core/problem.hpp"
#include "deltarule/serving.h"

namespace deltarule::detail {

// The options, q, k, v, the gates and cu_seqlens.
Status check_tokens(const deltarule_args& args, Problem& problem, Regions& regions);
// `out` and `faults`.
Status check_results(const deltarule_args& args, Problem& problem, Regions& regions);
Status check_faults(const deltarule_args& args, Problem& problem, Regions& regions);
// Every state, and the indices into their pools.
Status check_states(const deltarule_args& args, Problem& problem, Regions& regions);
// After the states.
Status check_rounding_seed(const deltarule_tensor& seed, Problem& problem, Regions& regions);

// Copies of the caller's structs, which the regions point into.
struct ServingArgs {
  deltarule_drafts drafts;
  deltarule_layer layer;
};

// The drafts and the layer.
Status check_serving(const deltarule_args& args, ServingArgs& copies, Problem& problem,
                     Regions& regions);
Status refuse_layer_reference(const deltarule_args& args, const Problem& problem);
Status read_layer(const deltarule_layer* given, deltarule_layer& layer);
// The convolution and the gated norm, after the drafts. This may rewrite `layer`.
Status check_layer(deltarule_layer& layer, Problem& problem, Regions& regions);
// The same for a backward, with one history for each sequence.
Status check_trained_layer(deltarule_layer& layer, Problem& problem, Regions& regions);
// The weight and the histories alone, whatever C is. This may rewrite `state`.
Status check_flushed_histories(const deltarule_tensor& weight, deltarule_tensor& state,
                               Problem& problem, Regions& regions);
// The log of `pool`.
Status check_log(const deltarule_tensor& log, const StateView& pool, Problem& problem,
                 Regions& regions);
// Fills `problem.pools`, after every check.
void relate_pools(Problem& problem);
std::array<const StateView*, kStateRoles> states_by_role(const Problem& problem);

// `types`, or any float type if the call is for the reference.
inline TypeSet allowed_types(const deltarule_args& args, TypeSet types) {
  return args.algorithm == DELTARULE_ALGORITHM_REFERENCE ? kReferenceTypes : types;
}

// A tensor shaped as the states are: [slots, HV, K, V] in the problem's layout.
Status check_pool(const char* name, const deltarule_tensor& tensor, TypeSet types, Axis slots,
                  const Problem& problem);

}  // namespace deltarule::detail
