// Describes a token tensor to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail::gpu {

// The axes are channel, token, head and batch. A box is `box_rows` swizzled rows of 128 bytes. The
// view must satisfy loads_as_tiles().
Status describe_tiles(CUtensorMap& map, const TokenView& view, const Problem& problem, int channels,
                      int box_rows, const char* name);

}  // namespace deltarule::detail::gpu
