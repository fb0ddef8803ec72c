// A typed layer over the C headers, for C++17 and later. Refusals become exceptions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "deltarule/backward.h"
#include "deltarule/deltarule.h"
#include "deltarule/serving.h"

struct __half;
struct __nv_bfloat16;

namespace deltarule {

// Storage for the 16-bit types, where CUDA's are not at hand.
struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Specialise this for element types of your own.
template <typename Element>
inline constexpr int32_t kDtype = 0;
template <>
inline constexpr int32_t kDtype<float> = DELTARULE_F32;
template <>
inline constexpr int32_t kDtype<double> = DELTARULE_F64;
template <>
inline constexpr int32_t kDtype<Bfloat16> = DELTARULE_BF16;
template <>
inline constexpr int32_t kDtype<__nv_bfloat16> = DELTARULE_BF16;
template <>
inline constexpr int32_t kDtype<Float16> = DELTARULE_F16;
template <>
inline constexpr int32_t kDtype<__half> = DELTARULE_F16;
template <>
inline constexpr int32_t kDtype<int32_t> = DELTARULE_I32;
template <>
inline constexpr int32_t kDtype<int64_t> = DELTARULE_I64;
template <>
inline constexpr int32_t kDtype<uint8_t> = DELTARULE_U8;
template <>
inline constexpr int32_t kDtype<bool> = DELTARULE_U8;

// A deltarule_tensor that knows its element type and rank: View(pointer, {B, T, H, K}).
template <typename Element, size_t Rank>
struct View : deltarule_tensor {
  static_assert(kDtype<std::remove_const_t<Element>> != 0, "deltarule has no such element type");
  static_assert(Rank <= DELTARULE_MAX_RANK);

  View(Element* elements, const int64_t (&sizes)[Rank], const int64_t (&strides)[Rank])
      : deltarule_tensor{} {
    data = const_cast<std::remove_const_t<Element>*>(elements);
    dtype = kDtype<std::remove_const_t<Element>>;
    rank = static_cast<int32_t>(Rank);
    for (size_t axis = 0; axis < Rank; ++axis) {
      shape[axis] = sizes[axis];
      stride[axis] = strides[axis];
    }
  }

  // Dense, with the last axis contiguous.
  View(Element* elements, const int64_t (&sizes)[Rank]) : View(elements, sizes, sizes) {
    uint64_t inner = 1;  // unsigned: absurd sizes wrap here, and the call refuses them
    for (size_t axis = Rank; axis-- > 0;) {
      stride[axis] = static_cast<int64_t>(inner);
      inner *= static_cast<uint64_t>(sizes[axis]);
    }
  }
};

// A struct of the C ABI with its size set, and every other field zero.
template <typename Struct>
Struct defaults() {
  Struct result{};
  result.struct_size = sizeof(Struct);
  return result;
}

// The required tensors. Assign the optional fields of deltarule_args afterwards.
struct Args : deltarule_args {
  template <typename Query, typename Key, typename Value, typename Element>
  Args(const View<Query, 4>& queries, const View<Key, 4>& keys, const View<Value, 4>& values,
       const View<Element, 4>& output)
      : deltarule_args{} {
    static_assert(!std::is_const_v<Element>, "the output is written");
    static_assert(std::is_same_v<const Query, const Element> &&
                      std::is_same_v<const Key, const Element> &&
                      std::is_same_v<const Value, const Element>,
                  "q, k, v and the output have one type");
    struct_size = sizeof(deltarule_args);
    q = queries;
    k = keys;
    v = values;
    out = output;
  }

  // Each of these sets a value together with the flag that turns it on.
  void set_scale(double value) {
    scale = value;
    flags |= DELTARULE_HAS_SCALE;
  }
  void set_padding_slot(int64_t value) {
    padding_slot = value;
    flags |= DELTARULE_HAS_PADDING_SLOT;
  }
  void set_gate_cap(float value) {
    gate_cap = value;
    flags |= DELTARULE_HAS_GATE_CAP;
  }
  void set_state_limit(float value) {
    state_limit = value;
    flags |= DELTARULE_HAS_STATE_LIMIT;
  }
};

inline deltarule_context cpu_context(int32_t threads = 0) {
  auto context = defaults<deltarule_context>();
  context.threads = threads;
  return context;
}

inline deltarule_context cuda_context(int32_t device_index, void* stream) {
  deltarule_context context = cpu_context();
  context.device = DELTARULE_CUDA;
  context.device_index = device_index;
  context.stream = stream;
  return context;
}

class Error : public std::runtime_error {
 public:
  Error(deltarule_status status, const char* message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] deltarule_status status() const noexcept { return status_; }

 private:
  deltarule_status status_;
};

// Throws an Error unless the C call that returned `status` succeeded.
inline void check(deltarule_status status) {
  if (status != DELTARULE_OK) {
    throw Error(status, deltarule_last_error());
  }
}

[[nodiscard]] inline deltarule_plan plan_forward(const deltarule_args& args,
                                                 const deltarule_context& context = cpu_context()) {
  auto plan = defaults<deltarule_plan>();
  check(deltarule_plan_forward(&args, &context, &plan));
  return plan;
}

inline void forward(const deltarule_args& args, const deltarule_context& context = cpu_context()) {
  check(deltarule_forward(&args, &context));
}

[[nodiscard]] inline deltarule_plan plan_forward_saving(
    const deltarule_args& args, const deltarule_tensor& saved,
    const deltarule_context& context = cpu_context()) {
  auto plan = defaults<deltarule_plan>();
  check(deltarule_plan_forward_saving(&args, &saved, &context, &plan));
  return plan;
}

inline void forward_saving(const deltarule_args& args, const deltarule_tensor& saved,
                           const deltarule_context& context = cpu_context()) {
  check(deltarule_forward_saving(&args, &saved, &context));
}

[[nodiscard]] inline deltarule_plan plan_backward(
    const deltarule_args& args, const deltarule_gradients& gradients,
    const deltarule_context& context = cpu_context()) {
  auto plan = defaults<deltarule_plan>();
  check(deltarule_plan_backward(&args, &gradients, &context, &plan));
  return plan;
}

inline void backward(const deltarule_args& args, const deltarule_gradients& gradients,
                     const deltarule_context& context = cpu_context()) {
  check(deltarule_backward(&args, &gradients, &context));
}

inline void flush_log(const deltarule_flush_args& args,
                      const deltarule_context& context = cpu_context()) {
  check(deltarule_flush_log(&args, &context));
}

inline void check_indices(const deltarule_args& args) { check(deltarule_check_indices(&args)); }

inline void check_indices(const deltarule_flush_args& args) {
  check(deltarule_check_flush_indices(&args));
}

inline void watch_faults(int32_t device_index) { check(deltarule_watch_faults(device_index)); }

}  // namespace deltarule
