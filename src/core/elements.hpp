// Reads and writes an element of any float type as a double.
#pragma once

#include <cstdint>

namespace deltarule::detail::reference {

double load(const void* data, int32_t dtype, int64_t index);
// Rounds once, to nearest even.
void store(void* data, int32_t dtype, int64_t index, double value);

}  // namespace deltarule::detail::reference
