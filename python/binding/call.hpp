// Turns Python arrays into the C ABI's views, and runs one entry point on them.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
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

// Without memory, as for planning.
deltarule_tensor dense_like(deltarule_tensor tensor);

// The context of one call, and everything that must outlive it. The first array that it views
// decides the device and the stream; the others must be on that device.
class Call {
 public:
  // A call that only plans copies nothing.
  explicit Call(bool only_plans = false);

  // Leaves `field` absent for None. Errors name the argument `name`.
  void view(nb::handle array, const char* name, Use use, deltarule_tensor& field);

  // A list lies on the host, where bad indices are an error unless there is `faults`. So if a GPU
  // call has one, this calls `check()` with every index field pointing at a copy on the host.
  template <typename Check>
  void check_lists(const deltarule_tensor& faults, const Check& check) {
    if (has_list_ && faults.dtype == 0 && context_.device == DELTARULE_CUDA) {
      move_indices(/*to_host=*/true);
      raise_unless_ok(check());
      move_indices(/*to_host=*/false);
    }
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
  struct IndexArray {
    nb::handle array;
    const char* name;
    deltarule_tensor* field;
  };

  Imported import_array(nb::handle array, const char* name, Use use);
  void join_device(const Imported& imported, nb::handle array, const char* name);
  void move_indices(bool to_host);
  nb::handle hold(nb::object temporary);

  deltarule_context context_{};
  nb::handle first_array_;
  const char* first_name_ = nullptr;
  bool only_plans_;
  bool has_callers_workspace_ = false;
  bool has_list_ = false;
  std::array<IndexArray, 12> indices_;  // more than any entry point has
  size_t index_count_ = 0;
  std::vector<nb::object> temporaries_;
  std::vector<std::shared_ptr<void>> keep_alive_;
};

}  // namespace deltarule::python
