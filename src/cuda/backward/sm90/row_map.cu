#include "cuda/backward/sm90/panels.cuh"
#include "cuda/runtime/tensor_map.hpp"

namespace deltarule::detail::gpu::backward::sm90 {

Status RowMap::describe(const Problem& problem, const Rows& rows, int heads) {
  if (rows.data == nullptr || problem.tokens == 0) {
    return {};
  }
  constexpr int64_t kWrappingStride = int64_t{1} << 34;  // times kWindow, 2^64
  const int64_t token_bytes = 2 * rows.token_stride;
  const Axis head_axis{heads, 2 * rows.head_stride};
  const Axis packed[] = {{kWindow, token_bytes},
                         head_axis,
                         {problem.tokens + 1, token_bytes},
                         {kWindow + 1, kWrappingStride - token_bytes}};
  const Axis dense[] = {{problem.tokens, token_bytes},
                        head_axis,
                        {problem.batch, 2 * rows.batch_stride},
                        {1, token_bytes}};
  return describe_boxes(map, {rows.data, DELTARULE_BF16, rows.columns, kChunk},
                        problem.cu_seqlens.present() ? packed : dense, "a gradient's input");
}

}  // namespace deltarule::detail::gpu::backward::sm90
