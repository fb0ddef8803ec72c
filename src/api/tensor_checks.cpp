#include "api/tensor_checks.hpp"

#include <algorithm>
#include <array>

namespace deltarule::detail {
namespace {

constexpr std::array kTypeNames = {"nothing", "f32", "bf16", "f16", "f64", "i32", "i64", "u8"};

bool is_known(int32_t dtype) { return dtype >= 0 && dtype < std::ssize(kTypeNames); }

Status wrong_type(const char* name, TypeSet types, int32_t dtype) {
  std::string expected;
  for (int32_t candidate = 1; is_known(candidate); ++candidate) {
    if ((types & only(candidate)) != 0) {
      expected.append(expected.empty() ? "type " : " or ").append(kTypeNames[candidate]);
    }
  }
  Status status = invalid(
      name, expected, is_known(dtype) ? kTypeNames[dtype] : "type code " + std::to_string(dtype));
  status.code = DELTARULE_INVALID_TYPE;
  return status;
}

std::string list_of(const int64_t* values, int32_t count) {
  std::string text = "[";
  for (int32_t index = 0; index < count; ++index) {
    text.append(index == 0 ? "" : ", ").append(std::to_string(values[index]));
  }
  return text + "]";
}

Status wrong_shape(const char* name, const deltarule_tensor& tensor,
                   std::initializer_list<Axis> axes) {
  std::string expected;
  for (const Axis& axis : axes) {
    expected.append(expected.empty() ? "shape [" : ", ").append(axis.name);
    if (axis.size != kAnySize) {
      expected.append("=").append(std::to_string(axis.size));
    }
  }
  const bool printable = tensor.rank >= 0 && tensor.rank <= DELTARULE_MAX_RANK;
  return invalid(
      name, expected + "]",
      printable ? list_of(tensor.shape, tensor.rank) : "rank " + std::to_string(tensor.rank));
}

bool has_shape(const deltarule_tensor& tensor, std::initializer_list<Axis> axes) {
  return tensor.rank == std::ssize(axes) &&
         std::equal(axes.begin(), axes.end(), tensor.shape, [](const Axis& axis, int64_t size) {
           return size >= 0 && (axis.size == kAnySize || axis.size == size);
         });
}

bool span_fits(const deltarule_tensor& tensor) {
  const int64_t limit = kMaxSpanBytes / element_bytes(tensor.dtype);
  int64_t span = 1;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    int64_t reach = 0;
    if (tensor.shape[axis] > 1 &&
        (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.stride[axis], &reach) ||
         reach > limit || reach < -limit)) {
      return false;
    }
    span += std::abs(reach);
  }
  return span <= limit;
}

}  // namespace

Status check_tensor(const char* name, const deltarule_tensor& tensor, TypeSet types,
                    std::initializer_list<Axis> axes) {
  if (!present(tensor)) {
    return invalid(name, "a tensor", "none");
  }
  if (!is_known(tensor.dtype) || (types & only(tensor.dtype)) == 0) {
    return wrong_type(name, types, tensor.dtype);
  }
  if (!has_shape(tensor, axes)) {
    return wrong_shape(name, tensor, axes);
  }
  if (!span_fits(tensor)) {
    return invalid(name, "a span of at most 2^48 bytes",
                   "shape " + list_of(tensor.shape, tensor.rank) + " with strides " +
                       list_of(tensor.stride, tensor.rank));
  }
  const int bytes = element_bytes(tensor.dtype);
  if (const auto excess = reinterpret_cast<uintptr_t>(tensor.data) & (bytes - 1); excess != 0) {
    return invalid(name, "a pointer aligned to " + std::to_string(bytes) + " bytes",
                   "one that is off by " + std::to_string(excess));
  }
  return {};
}

Status check_rows(const char* name, const deltarule_tensor& tensor, TypeSet types,
                  std::initializer_list<Axis> axes) {
  DELTARULE_TRY(check_tensor(name, tensor, types, axes));
  const int64_t* shape_end = tensor.shape + tensor.rank;
  if (stride_of(tensor, tensor.rank - 1) != 1 &&
      std::find(tensor.shape, shape_end, 0) == shape_end) {
    return invalid(name, "a contiguous last axis",
                   "strides " + list_of(tensor.stride, tensor.rank));
  }
  return {};
}

Status check_needs(const char* name, bool given, const char* requirement, bool met) {
  if (given && !met) {
    return invalid(name, std::string("it only with ") + requirement, "it without");
  }
  return {};
}

Status check_sequences(const char* name, int64_t count) {
  if (count > DELTARULE_MAX_SEQUENCES) {
    return invalid(name, "at most " + std::to_string(DELTARULE_MAX_SEQUENCES) + " sequences",
                   count);
  }
  return {};
}

Status check_choice(const char* name, int32_t value, int32_t last) {
  if (value < 0 || value > last) {
    return invalid(name, "a value from 0 to " + std::to_string(last), value);
  }
  return {};
}

int64_t stride_of(const deltarule_tensor& tensor, int axis) {
  for (int inner = axis; inner < tensor.rank; ++inner) {
    if (tensor.shape[inner] > 1) {
      return inner == axis ? tensor.stride[inner] : tensor.stride[inner] * tensor.shape[inner];
    }
  }
  return 1;
}

TokenView token_view(const deltarule_tensor& tensor, int32_t value_heads, int32_t head_mapping) {
  const auto heads = std::max(static_cast<int32_t>(tensor.shape[2]), 1);
  const bool grouped = head_mapping == DELTARULE_HEADS_GROUPED;
  return {.data = tensor.data,
          .batch_stride = stride_of(tensor, 0),
          .token_stride = stride_of(tensor, 1),
          .head_stride = stride_of(tensor, 2),
          .heads = heads,
          .head_divisor = grouped ? std::max(value_heads / heads, 1) : 1,
          .dtype = tensor.dtype,
          .per_channel = tensor.rank == 4};
}

StateView state_view(const deltarule_tensor& tensor, deltarule_state_layout layout) {
  const int64_t row_stride = stride_of(tensor, tensor.rank - 2);
  return {.data = tensor.data,
          .slots = tensor.shape[0],
          .slot_stride = stride_of(tensor, 0),
          .head_stride = stride_of(tensor, tensor.rank - 3),
          .key_stride = layout == DELTARULE_STATE_KV ? row_stride : 1,
          .value_stride = layout == DELTARULE_STATE_KV ? 1 : row_stride,
          .dtype = tensor.dtype};
}

IndexView index_view(const deltarule_tensor& tensor) {
  const bool has_columns = tensor.rank == 2;
  return {.data = tensor.data,
          .row_stride = stride_of(tensor, 0),
          .column_stride = has_columns ? stride_of(tensor, 1) : 0,
          .columns = has_columns ? static_cast<int32_t>(tensor.shape[1]) : 0,
          .dtype = tensor.dtype};
}

ChannelView channel_view(const deltarule_tensor& tensor, int channel_axis) {
  const bool has_columns = tensor.rank > channel_axis + 1;
  return {.data = tensor.data,
          .slot_stride = channel_axis > 0 ? stride_of(tensor, 0) : 0,
          .draft_stride = channel_axis > 1 ? stride_of(tensor, 1) : 0,
          .channel_stride = stride_of(tensor, channel_axis),
          .column_stride = has_columns ? stride_of(tensor, channel_axis + 1) : 0,
          .columns = has_columns ? static_cast<int32_t>(tensor.shape[channel_axis + 1]) : 1,
          .dtype = tensor.dtype};
}

ParameterView parameter_view(const deltarule_tensor& tensor) {
  return {.data = tensor.data,
          .head_stride = stride_of(tensor, 0),
          .channel_stride = tensor.rank == 2 ? stride_of(tensor, 1) : 0,
          .dtype = tensor.dtype};
}

}  // namespace deltarule::detail
