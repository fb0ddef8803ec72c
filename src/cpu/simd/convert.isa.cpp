#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

float load_element(const void* data, int32_t dtype, int64_t offset) {
  if (dtype == DELTARULE_F32) {
    return static_cast<const float*>(data)[offset];
  }
  if (dtype == DELTARULE_F64) {
    return static_cast<float>(static_cast<const double*>(data)[offset]);
  }
  const uint16_t bits = static_cast<const uint16_t*>(data)[offset];
  if (dtype == DELTARULE_BF16) {
    return bits_as<float>(uint32_t{bits} << 16);
  }
  const Halves halves = Halves{} + bits;
  return load(reinterpret_cast<const F16*>(&halves))[0];
}

void load_row(const void* data, int32_t dtype, int64_t offset, int count, float* row) {
  for_each_vector(static_cast<const char*>(data) + offset * element_bytes(dtype), dtype, count,
                  [row](int64_t index, Floats vector) { store(row + index, vector); });
}

void store_row(void* data, int32_t dtype, int64_t offset, int count, const float* row) {
  with_elements(data, dtype, [=](auto* elements) {
    int64_t index = 0;
    for (; index + kLanes <= count; index += kLanes) {
      store(elements + offset + index, load(row + index));
    }
    if (index < count) {
      store_first(elements + offset + index, load(row + index), count % kLanes);
    }
  });
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
