#include "tensors.hpp"

#include <algorithm>
#include <utility>

#include "core/elements.hpp"
#include "core/views.hpp"

namespace deltarule::test {
namespace {

template <typename Visit>
void for_each_offset(const deltarule_tensor& view, int axis, int64_t offset, const Visit& visit) {
  if (axis == view.rank) {
    visit(offset);
    return;
  }
  for (int64_t index = 0; index < view.shape[axis]; ++index) {
    for_each_offset(view, axis + 1, offset + index * view.stride[axis], visit);
  }
}

}  // namespace

// A gap of 8 keeps rows aligned for the vector paths, and one of 1 does not.
Tensors::Tensors(const Choices& choices, Upload upload)
    : choices_(choices), upload_(std::move(upload)), gap_(choices.pick({0, 0, 8, 1})) {}

deltarule_tensor Tensors::make(int32_t dtype, const Shape& shape, bool may_have_gaps,
                               const Store& store) {
  const int64_t gap = may_have_gaps ? gap_ : 0;
  deltarule_tensor view{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t span = 1;
  int64_t origin = 0;
  for (int32_t axis = view.rank - 1; axis >= 0; --axis) {
    const bool is_free = gap != 0 && axis < view.rank - 1;
    const int64_t step = span + (is_free && choices_.maybe() ? gap : 0);
    const bool reversed = is_free && gap == 1 && choices_.one_in(4);
    const int64_t reach = step * std::max<int64_t>(shape[axis] - 1, 0);
    view.shape[axis] = shape[axis];
    view.stride[axis] = reversed ? -step : step;
    origin += reversed ? reach : 0;
    span += reach;
  }
  const int64_t lead = gap != 0 && choices_.maybe() ? gap : 0;
  const int element_bytes = detail::element_bytes(dtype);
  std::vector bytes((lead + span) * element_bytes, std::byte{0xFF});
  if (store) {
    for_each_offset(view, 0, lead + origin, [&](int64_t offset) { store(bytes.data(), offset); });
  }
  void* data = memory_.emplace_back(upload_(bytes)).get();
  view.data = static_cast<std::byte*>(data) + (lead + origin) * element_bytes;
  last_ = {nullptr, dtype, lead + span, data};
  return view;
}

deltarule_tensor Tensors::uniform(int32_t dtype, const Shape& shape, double low, double high) {
  return make(dtype, shape, true, [&](void* data, int64_t offset) {
    noise_ = noise_ * 1664525U + 1013904223U;
    detail::store_double(data, dtype, offset, low + (high - low) * 0x1p-32 * noise_);
  });
}

deltarule_tensor Tensors::poisoned(int32_t dtype, const Shape& shape) {
  return make(dtype, shape, true, nullptr);
}

deltarule_tensor Tensors::indices(const Shape& shape, const std::vector<int64_t>& values) {
  const int32_t dtype = choices_.pick({DELTARULE_I32, DELTARULE_I64});
  auto value = values.begin();
  return make(dtype, shape, true, [&](void* data, int64_t offset) {
    if (dtype == DELTARULE_I32) {
      static_cast<int32_t*>(data)[offset] = static_cast<int32_t>(*value++);
    } else {
      static_cast<int64_t*>(data)[offset] = *value++;
    }
  });
}

deltarule_tensor Tensors::dense(int32_t dtype, const Shape& shape,
                                const std::vector<int32_t>& words) {
  return make(dtype, shape, false, [&](void* data, int64_t offset) {
    static_cast<int32_t*>(data)[offset] = words[offset % words.size()];
  });
}

void Tensors::mark_result(const char* name) {
  last_.name = name;
  results_.push_back(last_);
}

}  // namespace deltarule::test
