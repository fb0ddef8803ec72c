// Reads Python numbers, flags and named choices, with errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <string_view>

namespace deltarule::python {

double read_number(nanobind::handle value, const char* name);
int64_t read_integer(nanobind::handle value, const char* name);
int32_t read_int32(nanobind::handle value, const char* name);
bool read_flag(nanobind::handle value, const char* name);
std::string_view read_text(nanobind::handle value, const char* name);
// The position of `value` among `choices`.
int32_t read_choice(nanobind::handle value, const char* name,
                    std::span<const std::string_view> choices);

}  // namespace deltarule::python
