#include "call.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "dlpack_exchange.hpp"
#include "errors.hpp"

namespace deltarule::python {
namespace {

// What only the array's own library can do: copy, allocate, name its stream.
nb::object array_helper(const char* name) {
  return nb::module_::import_("deltarule._arrays").attr(name);
}

// 0 if the library has no such type.
int32_t element_type(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  struct Match {
    Code code;
    uint8_t bits;
    deltarule_dtype ours;
  };
  static constexpr Match kMatches[] = {
      {Code::Float, 32, DELTARULE_F32}, {Code::Bfloat, 16, DELTARULE_BF16},
      {Code::Float, 16, DELTARULE_F16}, {Code::Float, 64, DELTARULE_F64},
      {Code::Int, 32, DELTARULE_I32},   {Code::Int, 64, DELTARULE_I64},
      {Code::UInt, 8, DELTARULE_U8},    {Code::Bool, 8, DELTARULE_U8}};
  for (const Match& match : kMatches) {
    if (type == nb::dlpack::dtype{static_cast<uint8_t>(match.code), match.bits, 1}) {
      return match.ours;
    }
  }
  return 0;
}

std::string device_name(int32_t device, int32_t index) {
  return device == DELTARULE_CPU ? "cpu" : "cuda:" + std::to_string(index);
}

std::string attribute_text(nb::handle array, const char* attribute) {
  return nb::str(nb::getattr(array, attribute, nb::str("another"))).c_str();
}

deltarule_tensor to_view(void* data, nb::dlpack::dtype type, size_t rank, const int64_t* shape,
                         const int64_t* strides, nb::handle array, const char* name) {
  deltarule_tensor view{};
  view.data = data;
  view.dtype = element_type(type);
  view.rank = static_cast<int32_t>(rank);
  if (view.dtype == 0) {
    raise_type(name, "float32, bfloat16 or float16 values, or int32 or int64 indices",
               attribute_text(array, "dtype"));
  }
  if (rank > DELTARULE_MAX_RANK) {
    raise_value(name, "at most " + std::to_string(DELTARULE_MAX_RANK) + " axes",
                std::to_string(rank));
  }
  int64_t dense_stride = 1;
  for (int32_t axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.stride[axis] = strides != nullptr
                            ? strides[axis]
                            : std::exchange(dense_stride, dense_stride * shape[axis]);
  }
  return view;
}

// PyTorch keeps the sign of `z.conj().imag` in a flag, which DLPack drops. Such a view steps over
// the real parts, so one with an odd stride is spared the question.
void refuse_lazy_negation(const deltarule_tensor& view, nb::handle array, const char* name) {
  for (int32_t axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.stride[axis] % 2 != 0) {
      return;
    }
  }
  static const nb::handle kIsNegated = PyUnicode_InternFromString("is_neg");
  const nb::object negated = nb::steal(PyObject_CallMethodNoArgs(array.ptr(), kIsNegated.ptr()));
  if (!negated.is_valid()) {
    PyErr_Clear();  // another library's array
  } else if (negated.is(Py_True)) {
    raise_value(name, "values in memory (see Tensor.resolve_neg)", "a lazily negated view");
  }
}

// A view of a storage that has been freed, as FSDP leaves them, points at its offset from null.
// Real memory seldom lies that low, so few tensors are asked.
void refuse_freed_storage(const deltarule_tensor& view, nb::handle array, const char* name) {
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;
  if (reinterpret_cast<uintptr_t>(view.data) < kLargestOffset) {
    array_helper("require_storage")(array, name);
  }
}

// Whether the type's tensors may hold their elements elsewhere than DLPack says.
bool may_be_wrapper(nb::handle array) {
  static const nb::handle kPlainTypes = array_helper("PLAIN_TYPES").release();
  for (const nb::handle type : nb::borrow<nb::tuple>(kPlainTypes)) {
    if (type.is(array.type())) {
      return false;
    }
  }
  return true;
}

void watch_faults(int32_t device_index) {
  static std::vector<int32_t> watched;  // guarded by the GIL
  if (std::ranges::find(watched, device_index) == watched.end()) {
    Call::raise_unless_ok(deltarule_watch_faults(device_index));
    watched.push_back(device_index);
  }
}

bool has_strided_channels(const deltarule_tensor& view) {
  return view.rank == 4 && view.shape[3] > 1 && view.stride[3] != 1;
}

}  // namespace

struct Call::Imported {
  deltarule_tensor view;
  nb::dlpack::device device;
  const ExchangeTable* table;
};

deltarule_tensor dense_like(deltarule_tensor tensor) {
  tensor.data = nullptr;
  uint64_t inner = 1;  // unsigned: absurd sizes wrap here, and the call refuses them
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.stride[axis] = static_cast<int64_t>(std::exchange(inner, inner * tensor.shape[axis]));
  }
  return tensor;
}

Call::Call(bool only_plans) : only_plans_(only_plans) { context_.struct_size = sizeof(context_); }

nb::handle Call::hold(nb::object temporary) {
  return temporaries_.emplace_back(std::move(temporary));
}

Call::Imported Call::import_array(nb::handle array, const char* name, Use use) {
  if (const ExchangeTable* table = exchange_table(array)) {
    nb::dlpack::dltensor borrowed;
    if (table->borrow(array.ptr(), &borrowed) != 0) {
      nb::python_error cause;
      nb::raise_from(cause, PyExc_TypeError,
                     "%s: expected a dense tensor in CPU or CUDA memory, got one that DLPack "
                     "cannot describe",
                     name);
    }
    return {to_view(static_cast<char*>(borrowed.data) + borrowed.byte_offset, borrowed.dtype,
                    borrowed.ndim, borrowed.shape, borrowed.strides, array, name),
            borrowed.device, table};
  }
  const auto owner = std::make_shared<nb::ndarray<nb::ro>>();
  const nb::object exported = array_helper("export")(array, name, use == Use::kWrite);
  if (!nb::try_cast(exported, *owner, /*convert=*/false)) {
    raise_type(name, "an array of native floats or integers, strided by whole elements",
               attribute_text(array, "dtype"));
  }
  keep_alive_.push_back(owner);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): `export` has checked for writability.
  return {to_view(const_cast<void*>(owner->data()), owner->dtype(), owner->ndim(),
                  owner->shape_ptr(), owner->stride_ptr(), array, name),
          {owner->device_type(), owner->device_id()},
          nullptr};
}

void Call::join_device(const Imported& imported, nb::handle array, const char* name) {
  const auto [type, ordinal] = imported.device;
  const bool on_cuda = type == nb::device::cuda::value;
  if (!on_cuda && type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    raise_value(name, "a CPU or CUDA device", attribute_text(array, "device"));
  }
  const int32_t device = on_cuda ? DELTARULE_CUDA : DELTARULE_CPU;
  const int32_t index = on_cuda ? ordinal : 0;
  if (first_array_.is_valid()) {
    if (device != context_.device || index != context_.device_index) {
      raise_value(name,
                  "the device of " + std::string(first_name_) + ", " +
                      device_name(context_.device, context_.device_index),
                  device_name(device, index));
    }
    return;
  }
  first_array_ = array;
  first_name_ = name;
  context_.device = device;
  context_.device_index = index;
  if (on_cuda) {
    watch_faults(index);
  }
  if (on_cuda && imported.table == nullptr) {
    context_.stream = PyLong_AsVoidPtr(array_helper("current_stream")(array).ptr());
  } else if (on_cuda && imported.table->current_stream(type, index, &context_.stream) != 0) {
    throw nb::python_error();
  }
}

void Call::view(nb::handle array, const char* name, Use use, deltarule_tensor& field) {
  if (array.is_none()) {
    return;
  }
  if (use == Use::kIndices && first_array_.is_valid() &&
      (nb::isinstance<nb::list>(array) || nb::isinstance<nb::tuple>(array))) {
    array = hold(array_helper("indices")(array, name, first_array_));
    has_list_ = true;
  } else if (may_be_wrapper(array)) {
    array = hold(array_helper("unwrapped")(array, name));
  }
  const Imported imported = import_array(array, name, use);
  refuse_freed_storage(imported.view, array, name);
  refuse_lazy_negation(imported.view, array, name);
  join_device(imported, array, name);
  field = imported.view;
  if (use == Use::kChannels && has_strided_channels(field)) {
    field = only_plans_ ? dense_like(field)
                        : import_array(hold(array_helper("contiguous")(array)), name, use).view;
  } else if (use == Use::kIndices) {
    indices_.at(index_count_++) = {array, name, &field};
  }
}

void Call::move_indices(bool to_host) {
  for (const auto& [array, name, field] : std::span(indices_.data(), index_count_)) {
    *field = import_array(to_host ? hold(array.attr("cpu")()) : array, name, Use::kIndices).view;
  }
}

void Call::use_workspace(nb::handle array, const char* name) {
  deltarule_tensor bytes{};
  view(array, name, Use::kWrite, bytes);
  if (bytes.dtype != DELTARULE_U8) {
    raise_type(name, "uint8", attribute_text(array, "dtype"));
  }
  if (bytes.rank != 1 || (bytes.shape[0] > 1 && bytes.stride[0] != 1)) {
    raise_value(name, "one contiguous axis", "a view of shape " + attribute_text(array, "shape"));
  }
  context_.workspace = bytes.data;
  context_.workspace_bytes = static_cast<size_t>(bytes.shape[0]);
  has_callers_workspace_ = true;
}

// PyTorch reuses freed memory in stream order, so the workspace may go before the kernel has run.
void Call::reserve_workspace(size_t bytes) {
  if (bytes > 0 && !has_callers_workspace_) {
    use_workspace(hold(array_helper("empty")(first_array_, nb::make_tuple(bytes), "uint8")),
                  "workspace");
  }
}

void Call::raise_unless_ok(deltarule_status status) {
  if (status == DELTARULE_OK) {
    return;
  }
  PyObject* type = PyExc_ValueError;
  if (status == DELTARULE_INVALID_TYPE) {
    type = PyExc_TypeError;
  } else if (status == DELTARULE_OUT_OF_MEMORY) {
    type = PyExc_MemoryError;
  } else if (status == DELTARULE_DEVICE_ERROR) {
    type = PyExc_RuntimeError;
  }
  PyErr_SetString(type, deltarule_last_error());
  throw nb::python_error();
}

}  // namespace deltarule::python
