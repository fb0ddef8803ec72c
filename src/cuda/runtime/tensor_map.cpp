#include "cuda/runtime/tensor_map.hpp"

#include <string>

#include "cuda/runtime/driver.hpp"

namespace deltarule::detail::gpu {

Status describe_boxes(CUtensorMap& map, const BoxedRows& rows, std::span<const Axis> axes,
                      const char* name) {
  constexpr size_t kMostAxes = 4;
  const auto bytes = static_cast<cuuint32_t>(element_bytes(rows.dtype));
  cuuint64_t extents[kMostAxes] = {static_cast<cuuint64_t>(rows.channels)};
  cuuint64_t byte_strides[kMostAxes - 1] = {};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    extents[axis + 1] = static_cast<cuuint64_t>(axes[axis].extent);
    byte_strides[axis] = static_cast<cuuint64_t>(axes[axis].byte_stride);
  }
  const cuuint32_t box[] = {128 / bytes, static_cast<cuuint32_t>(rows.box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUresult result =
      encode == nullptr
          ? CUDA_ERROR_NOT_SUPPORTED
          : encode(&map,
                   bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                   static_cast<cuuint32_t>(axes.size() + 1), rows.data, extents, byte_strides, box,
                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) {
    return {};
  }
  return {
      DELTARULE_DEVICE_ERROR,
      std::string(name) + ": the driver refused its tensor map, error " + std::to_string(result)};
}

Status describe_tiles(CUtensorMap& map, const TokenView& view, const Problem& problem, int channels,
                      int box_rows, const char* name) {
  const int64_t bytes = element_bytes(view.dtype);
  const Axis axes[] = {{problem.tokens, bytes * view.token_stride},
                       {view.heads, bytes * view.head_stride},
                       {problem.batch, bytes * view.batch_stride}};
  return describe_boxes(map, {view.data, view.dtype, channels, box_rows}, axes, name);
}

}  // namespace deltarule::detail::gpu
