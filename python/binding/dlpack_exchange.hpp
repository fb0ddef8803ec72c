// DLPack's C exchange table: a tensor's view and the current stream without running Python code.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace deltarule::python {

// The layout of DLPackExchangeAPI in DLPack 1.x, which nanobind does not declare. Functions return
// 0, or -1 with a Python error set.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* older;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  int (*borrow)(void* object, nanobind::dlpack::dltensor* view);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

// The table of `array`'s type, or null if it has none that we can use.
const ExchangeTable* exchange_table(nanobind::handle array);

}  // namespace deltarule::python
