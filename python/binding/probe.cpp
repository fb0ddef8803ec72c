#include "probe.hpp"

#include <cstdint>
#include <mutex>
#include <vector>

namespace deltarule::python {
namespace {

namespace nb = nanobind;

struct Probe {
  int32_t shared_bytes = 0;
  deltarule_trace trace{};
  std::mutex mutex;  // calls run without the GIL
  std::vector<const char*> launched;
};

Probe& probe() {
  static Probe own;
  return own;
}

void note_launch(void* /*user*/, const char* kernel) {
  const std::scoped_lock lock(probe().mutex);
  probe().launched.push_back(kernel);
}

// `splits` is the address of a word on the GPU, or 0.
void start_trace(uintptr_t splits) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  probe().trace = {note_launch, nullptr, reinterpret_cast<int32_t*>(splits)};
}

nb::list take_launches() {
  const std::scoped_lock lock(probe().mutex);
  nb::list names;
  for (const char* name : probe().launched) {
    names.append(name);
  }
  probe().launched.clear();
  return names;
}

}  // namespace

void attach_probe(deltarule_context& context) {
  context.shared_bytes = probe().shared_bytes;
  context.trace = &probe().trace;
}

void bind_probe(nb::module_& module) {
  module.def("limit_shared_bytes", [](int32_t bytes) { probe().shared_bytes = bytes; });
  module.def("start_trace", start_trace);
  module.def("take_launches", take_launches);
}

}  // namespace deltarule::python
