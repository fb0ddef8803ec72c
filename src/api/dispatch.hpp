// Chooses the kernel for a checked problem, and runs it.
#pragma once

#include "api/regions.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace deltarule::detail {

struct Route {
  deltarule_plan plan{};  // as the caller sees it
  cpu::Choice cpu;
  Chip chip;
  CudaPlan cuda;
};

Status choose_route(const Problem& problem, deltarule_algorithm algorithm,
                    const deltarule_context& context, Route& route);

// Checks the pointers and the workspace, then runs on the context's device.
Status run_route(const Problem& problem, const Route& route, const deltarule_context& context,
                 const Regions& regions);

// The last steps of run_route, for callers that put other kernels around them.
Status run_on_cpu(const Problem& problem, const Route& route, const deltarule_context& context);
Status launch_on_gpu(const Problem& problem, const CudaPlan& plan, const gpu::Queue& queue);

}  // namespace deltarule::detail
