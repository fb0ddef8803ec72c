// Chooses the kernel, the split of the work and the workspace, from sizes alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "core/status.hpp"
#include "plan/prefill_fused.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail {

// What the planner may know about a GPU.
struct Chip {
  int32_t capability = 0;  // 90 for an H100
  int32_t multiprocessors = 0;
  int32_t shared_bytes = 0;  // the most that one block can opt in to
};

enum class CudaKernel : uint8_t { kStep, kTwoPass, kFused };

inline constexpr size_t kWorkspaceAlignment = 256;

struct CudaPlan {
  CudaKernel kernel = CudaKernel::kStep;
  size_t workspace_bytes = 0;   // from a pointer aligned to kWorkspaceAlignment
  int64_t stepped_length = -1;  // as Problem's: the step kernel takes those, beside the prefill
  gpu::prefill::two_pass::Plan two_pass;
  gpu::prefill::fused_sm90::Plan fused;
};

// A packed batch of decodes may have this many tokens more before it is taken to hold a prompt.
inline constexpr int64_t kLongestHiddenPrompt = 64;

// False if no chunked kernel takes the problem's sequences that are longer than its stepped_length.
bool plan_chunked(const Problem& problem, const Chip& chip, deltarule_isa isa, CudaPlan& plan);

Status plan_cuda(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                 deltarule_isa isa, CudaPlan& plan);

const char* kernel_name(const CudaPlan& plan);

}  // namespace deltarule::detail
