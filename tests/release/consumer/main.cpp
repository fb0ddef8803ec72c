#include <deltarule/deltarule.hpp>

// NOLINTNEXTLINE(bugprone-exception-escape): a refusal should fail the test with its message
int main() {
  const float q = 2, k = 3, v = 5;
  float out = 0;
  const auto one_element = [](auto& value) { return deltarule::View(&value, {1, 1, 1, 1}); };
  deltarule::forward(
      deltarule::Args(one_element(q), one_element(k), one_element(v), one_element(out)));
  return out == q * k * v ? 0 : 1;
}
