// Makes and owns a random call's tensors. Each allocation is exactly as large as its view, so that
// a sanitizer sees any access past it, and the gaps inside a view hold NaN.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "choices.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::test {

using Shape = std::vector<int64_t>;
// Returns a copy of the bytes on the device under test.
using Upload = std::function<std::shared_ptr<void>(std::span<const std::byte>)>;

// The whole allocation of a tensor that a call writes.
struct Result {
  const char* name;
  int32_t dtype;
  int64_t elements;
  const void* data;
};

class Tensors {
 public:
  Tensors(const Choices& choices, Upload upload);

  deltarule_tensor uniform(int32_t dtype, const Shape& shape, double low, double high);
  deltarule_tensor poisoned(int32_t dtype, const Shape& shape);
  deltarule_tensor indices(const Shape& shape, const std::vector<int64_t>& values);
  // Without gaps, and holding `words` over and over.
  deltarule_tensor dense(int32_t dtype, const Shape& shape, const std::vector<int32_t>& words);

  // Lists the tensor that was made last among the results.
  void mark_result(const char* name);
  [[nodiscard]] const std::vector<Result>& results() const { return results_; }

 private:
  using Store = std::function<void(void* data, int64_t offset)>;

  // Calls `store` for each element, in order.
  deltarule_tensor make(int32_t dtype, const Shape& shape, bool may_have_gaps, const Store& store);

  const Choices& choices_;
  Upload upload_;
  int64_t gap_;  // elements after a padded row; 0 if every tensor is dense
  uint32_t noise_ = 1;
  std::vector<std::shared_ptr<void>> memory_;
  Result last_{};
  std::vector<Result> results_;
};

}  // namespace deltarule::test
