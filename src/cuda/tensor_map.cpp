#include "cuda/tensor_map.hpp"

#include <string>

#include "cuda/driver.hpp"

namespace deltarule::detail::gpu {

Status describe_tiles(CUtensorMap& map, const TokenView& view, const Problem& problem, int channels,
                      int box_rows, const char* name) {
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const auto bytes = static_cast<cuuint32_t>(element_bytes(view.dtype));
  const cuuint64_t extents[] = {size(channels), size(problem.tokens), size(view.heads),
                                size(problem.batch)};
  const cuuint64_t byte_strides[] = {bytes * size(view.token_stride),
                                     bytes * size(view.head_stride),
                                     bytes * size(view.batch_stride)};
  const cuuint32_t box[] = {128 / bytes, static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUresult result =
      encode == nullptr
          ? CUDA_ERROR_NOT_SUPPORTED
          : encode(&map,
                   bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 4,
                   view.data, extents, byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) {
    return {};
  }
  return {
      DELTARULE_DEVICE_ERROR,
      std::string(name) + ": the driver refused its tensor map, error " + std::to_string(result)};
}

}  // namespace deltarule::detail::gpu
