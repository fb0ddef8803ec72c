// Describes a token tensor to TMA.
#pragma once

#include <cuda.h>

#include <span>

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail::gpu {

struct Axis {
  int64_t extent;
  int64_t byte_stride;
};

struct BoxedRows {
  void* data;
  int32_t dtype;
  int channels;
  int box_rows;
};

// Boxes of 128 swizzled bytes by `box_rows` along the first of up to three `axes`.
Status describe_boxes(CUtensorMap& map, const BoxedRows& rows, std::span<const Axis> axes,
                      const char* name);

// The axes are channel, token, head and batch. A box is `box_rows` swizzled rows of 128 bytes. The
// view must satisfy loads_as_tiles().
Status describe_tiles(CUtensorMap& map, const TokenView& view, const Problem& problem, int channels,
                      int box_rows, const char* name);

}  // namespace deltarule::detail::gpu
