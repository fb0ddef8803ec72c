// Reads and writes an element of any float type as a double.
#pragma once

#include <cstdint>

namespace deltarule::detail {

double load_double(const void* data, int32_t dtype, int64_t index);
// Rounds once, to nearest even.
void store_double(void* data, int32_t dtype, int64_t index, double value);

}  // namespace deltarule::detail
