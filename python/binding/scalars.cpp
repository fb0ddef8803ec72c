#include "scalars.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "errors.hpp"

namespace deltarule::python {

namespace nb = nanobind;

double read_number(nb::handle value, const char* name) {
  double number = 0;
  if (!nb::try_cast(value, number)) {
    raise_type(name, "a number", value);
  }
  return number;
}

int64_t read_integer(nb::handle value, const char* name) {
  if (PyIndex_Check(value.ptr()) == 0) {
    raise_type(name, "an integer", value);
  }
  int64_t integer = 0;
  if (!nb::try_cast(value, integer)) {
    raise_value(name, "an integer that fits 64 bits", nb::repr(value).c_str());
  }
  return integer;
}

int32_t read_int32(nb::handle value, const char* name) {
  const int64_t integer = read_integer(value, name);
  if (!std::in_range<int32_t>(integer)) {
    raise_value(name, "an integer that fits 32 bits", std::to_string(integer));
  }
  return static_cast<int32_t>(integer);
}

bool read_flag(nb::handle value, const char* name) {
  if (!nb::isinstance<nb::int_>(value)) {
    raise_type(name, "a bool", value);
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::string_view read_text(nb::handle value, const char* name) {
  if (!nb::isinstance<nb::str>(value)) {
    raise_type(name, "a str", value);
  }
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &length);
  if (text == nullptr) {
    throw nb::python_error();
  }
  return {text, static_cast<size_t>(length)};
}

int32_t read_choice(nb::handle value, const char* name, std::span<const std::string_view> choices) {
  if (const auto found = std::ranges::find(choices, read_text(value, name));
      found != choices.end()) {
    return static_cast<int32_t>(found - choices.begin());
  }
  std::string expected;
  for (const std::string_view choice : choices) {
    expected.append(expected.empty() ? "one of '" : ", '").append(choice).append("'");
  }
  raise_value(name, expected, nb::repr(value).c_str());
}

}  // namespace deltarule::python
