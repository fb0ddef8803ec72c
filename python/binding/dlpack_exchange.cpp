#include "dlpack_exchange.hpp"

namespace deltarule::python {
namespace {

namespace nb = nanobind;

const ExchangeTable* look_up(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) {
    return nullptr;
  }
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (table != nullptr && table->major_version != nb::dlpack::major_version) {
    table = table->older;
  }
  return table != nullptr && table->borrow != nullptr ? table : nullptr;
}

}  // namespace

const ExchangeTable* exchange_table(nb::handle array) {
  // Guarded by the GIL. The reference keeps another type from taking this one's address.
  static nb::handle last_type;
  static const ExchangeTable* last_table = nullptr;
  const nb::handle type = array.type();
  if (!type.is(last_type)) {
    const ExchangeTable* table = look_up(type);
    const nb::object replaced = nb::steal(last_type);
    last_type = type.inc_ref();
    last_table = table;
    return table;
  }
  return last_table;
}

}  // namespace deltarule::python
