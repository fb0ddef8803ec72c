#include <array>
#include <string>

#include "cuda/backward/sm90/panels.cuh"
#include "cuda/driver.hpp"

namespace deltarule::detail::backward {

Status RowMap::describe(const Problem& problem, const Rows& rows, int heads) {
  static const auto encode =
      gpu::driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (rows.data == nullptr || problem.tokens == 0) {
    return {};
  }
  const auto sizes = [](auto... values) { return std::array{static_cast<cuuint64_t>(values)...}; };
  const bool packed = problem.cu_seqlens.present();
  const auto extents = packed ? sizes(rows.columns, kChunk, heads, problem.tokens + 1)
                              : sizes(rows.columns, problem.tokens, heads, problem.batch);
  const auto strides = sizes(2 * rows.token_stride, 2 * rows.head_stride,
                             2 * (packed ? rows.token_stride : rows.batch_stride));
  // The first window lies before the tensor, but no box reaches into it.
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(rows.data) - (packed ? kChunk * strides[0] : 0);
  const cuuint32_t box[] = {kPanelColumns, kChunk, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode == nullptr
          ? CUDA_ERROR_NOT_SUPPORTED
          : encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, reinterpret_cast<void*>(start),
                   extents.data(), strides.data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) {
    return {};
  }
  return {DELTARULE_DEVICE_ERROR,
          "describing a tensor to the copy engine: driver error " + std::to_string(result)};
}

}  // namespace deltarule::detail::backward
