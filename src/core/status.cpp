#include "core/status.hpp"

namespace deltarule::detail {

Status invalid(std::string_view name, std::string_view expected, std::string_view got) {
  return {DELTARULE_INVALID_VALUE,
          std::string(name).append(": expected ").append(expected).append(", got ").append(got)};
}

Status invalid(std::string_view name, std::string_view expected, int64_t got) {
  return invalid(name, expected, std::to_string(got));
}

}  // namespace deltarule::detail
