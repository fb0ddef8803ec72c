#include "api/gpu_call.hpp"

#include "api/tensor_checks.hpp"

namespace deltarule::detail {

Status check_workspace(const deltarule_context& context, size_t aligned_bytes,
                       const Regions& regions) {
  const size_t needed = padded_workspace(aligned_bytes);
  if (needed == 0) {
    return {};
  }
  const size_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (given < needed) {
    return invalid("context.workspace", "the plan's " + std::to_string(needed) + " bytes",
                   std::to_string(given));
  }
  const deltarule_tensor workspace{.data = context.workspace,
                                   .dtype = DELTARULE_U8,
                                   .rank = 1,
                                   .shape = {static_cast<int64_t>(needed)},
                                   .stride = {1}};
  Regions with_workspace = regions;
  with_workspace.add("context.workspace", workspace, Access::kWrite);
  return with_workspace.check_overlap();
}

}  // namespace deltarule::detail
