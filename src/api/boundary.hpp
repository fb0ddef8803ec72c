// What every entry point of the C ABI does first and last.
#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <new>

#include "core/status.hpp"

namespace deltarule::detail {

// Keeps the message for deltarule_last_error().
deltarule_status fail(deltarule_status code, const char* message) noexcept;

// Runs `body`, which returns a Status. No exception leaves.
template <typename Body>
deltarule_status at_boundary(const Body& body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? DELTARULE_OK : fail(status.code, status.message.c_str());
  } catch (const std::bad_alloc&) {
    return fail(DELTARULE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return fail(DELTARULE_DEVICE_ERROR, error.what());
  } catch (...) {
    return fail(DELTARULE_DEVICE_ERROR, "an unknown exception");
  }
}

// `given` is not null, and its struct_size lies between the two.
Status check_struct(const char* name, const void* given, size_t least_bytes, size_t most_bytes);

// Copies a caller's struct, which may be an earlier and shorter one: the rest becomes zero.
template <typename Struct>
Status read_struct(const char* name, const Struct* given, size_t least_bytes, Struct& copy) {
  DELTARULE_TRY(check_struct(name, given, least_bytes, sizeof(Struct)));
  const size_t bytes = given->struct_size;
  std::memcpy(&copy, given, bytes);
  std::memset(reinterpret_cast<std::byte*>(&copy) + bytes, 0, sizeof(Struct) - bytes);
  copy.struct_size = sizeof(Struct);
  return {};
}

Status read_args(const deltarule_args* given, deltarule_args& args);
// Also checks the fields. A null context is the CPU's default.
Status read_context(const deltarule_context* given, deltarule_context& context);
// Fills as much of `given` as it has room for.
Status write_plan(deltarule_plan plan, deltarule_plan* given);

}  // namespace deltarule::detail
