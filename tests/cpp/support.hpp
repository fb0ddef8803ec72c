// Buffers on either device, random data, and a small valid call.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "deltarule/deltarule.hpp"

#define SKIP_WITHOUT(device)                                    \
  if (deltarule_supports(device, 0, DELTARULE_ISA_BEST) == 0) { \
    GTEST_SKIP() << "no GPU";                                   \
  }

namespace deltarule::test {

using Floats = std::vector<float>;

// The library's stated bounds for fp32 inputs.
inline constexpr double kOrdinaryBound = 1e-5;
inline constexpr double kHardCaseBound = 1e-4;

std::shared_ptr<void> allocate(deltarule_device device, size_t bytes);
// Between any two places, after all the device's work, and complete on return.
void copy(deltarule_device device, void* to, const void* from, size_t bytes);

template <typename Element>
class Buffer {
 public:
  Buffer(deltarule_device device, const std::vector<Element>& values)
      : device_(device), size_(values.size()), memory_(allocate(device, size_ * sizeof(Element))) {
    write(values);
  }

  [[nodiscard]] Element* data() const { return static_cast<Element*>(memory_.get()); }
  void write(const std::vector<Element>& values) const {
    copy(device_, data(), values.data(), size_ * sizeof(Element));
  }
  [[nodiscard]] std::vector<Element> read() const {
    std::vector<Element> values(size_);
    copy(device_, values.data(), data(), size_ * sizeof(Element));
    return values;
  }

 private:
  deltarule_device device_;
  size_t size_;
  std::shared_ptr<void> memory_;
};

// The same seed gives the same values.
Floats uniform(uint32_t seed, int64_t count, float low, float high);
// Rows of `dim` channels with a length near 1.
Floats unit_rows(uint32_t seed, int64_t count, int64_t dim);
inline Floats poison(int64_t count) { return Floats(count, NAN); }

// ||actual - expected|| / ||expected||; infinite if there is a NaN.
double relative_error(std::span<const float> actual, std::span<const float> expected);
bool same_bits(const Floats& one, const Floats& other);

deltarule_context context_for(deltarule_device device);
// A forward call with the workspace that it asks for.
deltarule_status run_on(deltarule_device device, const deltarule_args& args);
std::string device_name(const testing::TestParamInfo<deltarule_device>& info);

struct Sizes {
  int64_t batch = 2;
  int64_t tokens = 3;
  int64_t qk_heads = 2;
  int64_t value_heads = 4;
  int64_t key_dim = 8;
  int64_t value_dim = 6;
  int64_t states = batch;
};

// Random fp32 GDN inputs, with the outputs poisoned.
struct Call {
  explicit Call(const Sizes& sizes = {}, deltarule_device device = DELTARULE_CPU);

  Buffer<float> q, k, v, g, beta, initial_state, out, final_state;
  Args args;
};

}  // namespace deltarule::test
