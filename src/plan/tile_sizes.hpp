// The sizes that the tensor cores and TMA set, which planners and kernels both count in.
#pragma once

namespace deltarule::detail::gpu {

inline constexpr int kBlock = 16;                         // the side of a tensor-core block
inline constexpr int kPanelRowBytes = 128;                // what the widest swizzle spans
inline constexpr int kPanelColumns = kPanelRowBytes / 2;  // of 16 bits

}  // namespace deltarule::detail::gpu
