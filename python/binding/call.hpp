// Turns Python arrays into the C ABI's views, and runs one entry point on them.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "deltarule/deltarule.h"

namespace deltarule::python {

namespace nb = nanobind;

enum class Use : uint8_t {
  kRead,      // viewed as it is
  kChannels,  // read; copied first if it has four axes and the last is not contiguous
  kIndices,   // read; a list or tuple is copied to the call's device
  kWrite,
};

// The context of one call, and everything that must outlive it. The first array that it views
// decides the device and the stream; the others must be on that device.
class Call {
 public:
  Call();

  // None gives an absent view. Errors name the argument `name`.
  deltarule_tensor view(nb::handle array, const char* name, Use use);

  // A zeroed struct that lives as long as the call, for the ABI's optional extensions.
  template <typename Struct>
  Struct& extension() {
    const auto created = std::make_shared<Struct>();
    created->struct_size = sizeof(Struct);
    keep_alive_.push_back(created);
    return *created;
  }

  void use_workspace(nb::handle array, const char* name);

  // Takes `bytes` from the first array's allocator, unless the caller gave a workspace.
  void reserve_workspace(size_t bytes);

  deltarule_context& context() { return context_; }

  // Calls `entry(&context)` without the GIL.
  template <typename Entry>
  deltarule_status attempt(const Entry& entry) {
    const nb::gil_scoped_release unlocked;
    return entry(&context_);
  }

  // The same, but raises if it refuses.
  template <typename Entry>
  void run(const Entry& entry) {
    raise_unless_ok(attempt(entry));
  }

  // Raises the Python exception that matches `status`, with the library's message.
  static void raise_unless_ok(deltarule_status status);

 private:
  struct Imported;

  Imported import_array(nb::handle array, const char* name, Use use);
  void join_device(const Imported& imported, nb::handle array, const char* name);
  nb::handle hold(nb::object temporary);

  deltarule_context context_{};
  nb::handle first_array_;
  const char* first_name_ = nullptr;
  bool has_callers_workspace_ = false;
  std::vector<nb::object> temporaries_;
  std::vector<std::shared_ptr<void>> keep_alive_;
};

}  // namespace deltarule::python
