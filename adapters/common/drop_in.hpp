// What the drop-ins share: their callers bring raw pointers and no workspace.
#pragma once

#include <cstdint>
#include <exception>
#include <initializer_list>
#include <new>
#include <span>
#include <string>

#include "deltarule/deltarule.hpp"

namespace deltarule::adapters {

// Runs `body`, and turns what it throws into a status and the thread's last error.
template <typename Body>
deltarule_status status_of(const Body& body) noexcept {
  try {
    body();
    return DELTARULE_OK;
  } catch (const Error& error) {
    deltarule_set_last_error(error.what());
    return error.status();
  } catch (const std::bad_alloc&) {
    deltarule_set_last_error("out of host memory");
    return DELTARULE_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    deltarule_set_last_error(error.what());
    return DELTARULE_DEVICE_ERROR;
  }
}

// Throws "name: expected ..., got ...".
[[noreturn]] void refuse(const char* name, const std::string& expected, const std::string& got);

// Refuses sizes that are negative, or whose product no tensor may have. Any product of sizes that
// pass is safe from overflow.
void check_sizes(const char* names, std::initializer_list<int64_t> sizes);

// `pointer + elements`, except that null stays null, for the call to refuse.
template <typename Element>
Element* advanced(Element* pointer, int64_t elements) {
  return pointer == nullptr ? nullptr : pointer + elements;
}

// Narrows an axis of an fp32 tensor to `count` entries: `first`, then every `step`th.
void narrow(deltarule_tensor& tensor, int axis, int64_t first, int64_t count, int64_t step = 1);

// The context of `stream` on the thread's current GPU.
deltarule_context current_gpu(void* stream);

// Checks every call, then runs them in order. Finds workspace if the context has too little.
void run_drop_in(std::span<deltarule_args> calls, const deltarule_context* context);

}  // namespace deltarule::adapters
