// Checks of one tensor, and the views that kernels take of it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail {

// Bit d is set if deltarule_dtype d is allowed.
using TypeSet = uint32_t;

constexpr TypeSet only(int32_t dtype) { return TypeSet{1} << dtype; }

inline constexpr TypeSet kInputTypes =
    only(DELTARULE_F32) | only(DELTARULE_BF16) | only(DELTARULE_F16);
inline constexpr TypeSet kReferenceTypes = kInputTypes | only(DELTARULE_F64);
inline constexpr TypeSet kIndexTypes = only(DELTARULE_I32) | only(DELTARULE_I64);

// Rows, sequence-heads and index columns are counted in 32 bits; offsets in 64.
inline constexpr int64_t kMaxCount = INT32_MAX;
// The most bytes that one tensor may span. It leaves 15 bits for the planners' products.
inline constexpr int64_t kMaxSpanBytes = int64_t{1} << 48;

inline constexpr int64_t kAnySize = -1;

struct Axis {
  const char* name;
  int64_t size = kAnySize;
};

inline bool present(const deltarule_tensor& tensor) { return tensor.dtype != 0; }

// Presence, type, shape, the pointer's alignment and the span.
Status check_tensor(const char* name, const deltarule_tensor& tensor, TypeSet types,
                    std::initializer_list<Axis> axes);
// As check_tensor, and the last axis is contiguous.
Status check_rows(const char* name, const deltarule_tensor& tensor, TypeSet types,
                  std::initializer_list<Axis> axes);
// Refuses `name` if it is `given` although `requirement` is not met.
Status check_needs(const char* name, bool given, const char* requirement, bool met);
Status check_sequences(const char* name, int64_t count);
// An enumerator from 0 to `last`.
Status check_choice(const char* name, int32_t value, int32_t last);

// An axis of one element may come with any stride; this gives it that of a dense tensor.
int64_t stride_of(const deltarule_tensor& tensor, int axis);

// These take checked tensors.
TokenView token_view(const deltarule_tensor& tensor, int32_t value_heads, int32_t head_mapping);
// The slot is the first axis; the head and the matrix are the last three.
StateView state_view(const deltarule_tensor& tensor, deltarule_state_layout layout);
IndexView index_view(const deltarule_tensor& tensor);
// The channels are axis `channel_axis`, after the slot and the draft and before the columns.
ChannelView channel_view(const deltarule_tensor& tensor, int channel_axis);
ParameterView parameter_view(const deltarule_tensor& tensor);

}  // namespace deltarule::detail
