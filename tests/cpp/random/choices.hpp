// A source of decisions: a seeded generator in the tests, and the input's bytes in the fuzzer.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>

namespace deltarule::test {

struct Choices {
  std::function<int64_t(int64_t low, int64_t high)> between;  // both included

  [[nodiscard]] bool one_in(int64_t count) const { return between(1, count) == count; }
  [[nodiscard]] bool maybe() const { return one_in(2); }

  template <typename Option>
  [[nodiscard]] Option pick(std::initializer_list<Option> options) const {
    return options.begin()[between(0, std::ssize(options) - 1)];
  }
};

}  // namespace deltarule::test
