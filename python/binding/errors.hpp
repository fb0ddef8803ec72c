// Refusals of the binding itself, worded like the library's.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace deltarule::python {

inline std::string mismatch(const char* name, const std::string& expected, const std::string& got) {
  return std::string(name) + ": expected " + expected + ", got " + got;
}

[[noreturn]] inline void raise_type(const char* name, const std::string& expected,
                                    const std::string& got) {
  throw nanobind::type_error(mismatch(name, expected, got).c_str());
}

[[noreturn]] inline void raise_type(const char* name, const std::string& expected,
                                    nanobind::handle got) {
  raise_type(name, expected, std::string(nanobind::inst_name(got).c_str()));
}

[[noreturn]] inline void raise_value(const char* name, const std::string& expected,
                                     const std::string& got) {
  throw nanobind::value_error(mismatch(name, expected, got).c_str());
}

}  // namespace deltarule::python
