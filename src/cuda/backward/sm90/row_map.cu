#include <algorithm>
#include <span>

#include "cuda/backward/sm90/panels.cuh"
#include "cuda/runtime/tensor_map.hpp"

namespace deltarule::detail::gpu::backward::sm90 {

Status RowMap::describe(const Problem& problem, const Rows& tensor, int heads) {
  if (tensor.data == nullptr || problem.tokens == 0) {
    return {};
  }
  const auto describe_as = [&](CUtensorMap& map, int box_rows, std::span<const Axis> axes) {
    return describe_boxes(map, {tensor.data, DELTARULE_BF16, tensor.columns, box_rows}, axes,
                          "a gradient's input");
  };
  const int64_t token_bytes = 2 * tensor.token_stride;
  const Axis head_axis{heads, 2 * tensor.head_stride};
  const Axis dense[] = {
      {problem.tokens, token_bytes}, head_axis, {problem.batch, 2 * tensor.batch_stride}};
  if (!problem.cu_seqlens.present()) {
    return describe_as(chunks, kChunk, dense);
  }
  const Axis windows[] = {{kChunk, token_bytes},
                          head_axis,
                          {std::max<int64_t>(problem.tokens - kChunk + 1, 1), token_bytes}};
  DELTARULE_TRY(describe_as(chunks, kChunk, windows));
  return describe_as(rows, 1, dense);
}

}  // namespace deltarule::detail::gpu::backward::sm90
