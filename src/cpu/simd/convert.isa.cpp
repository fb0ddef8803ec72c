#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

template <typename Element>
DELTARULE_INLINE void load_elements(const Element* source, int count, float* row) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    store(row + index, load(source + index));
  }
  if (index < count) {
    store(row + index, load_first(source + index, count - index));
  }
}

}  // namespace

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
  if (dtype == DELTARULE_F32) {
    load_elements(static_cast<const float*>(data) + offset, count, row);
  } else if (dtype == DELTARULE_BF16) {
    load_elements(static_cast<const Bf16*>(data) + offset, count, row);
  } else {
    load_elements(static_cast<const F16*>(data) + offset, count, row);
  }
}

void store_row(void* data, int32_t dtype, int64_t offset, int count, const float* row) {
  with_elements(data, dtype, [=](auto* elements) {
    int index = 0;
    for (; index + kLanes <= count; index += kLanes) {
      store(elements + offset + index, load(row + index));
    }
    if (index < count) {
      store_first(elements + offset + index, load(row + index), count - index);
    }
  });
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
