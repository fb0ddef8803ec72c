#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "deltarule/deltarule.h"

namespace deltarule::detail {

// The result of a step that can refuse. Success allocates nothing.
struct [[nodiscard]] Status {
  deltarule_status code = DELTARULE_OK;
  std::string message;

  [[nodiscard]] bool ok() const { return code == DELTARULE_OK; }
};

// Every refusal reads "name: expected ..., got ...".
Status invalid(std::string_view name, std::string_view expected, std::string_view got);
Status invalid(std::string_view name, std::string_view expected, int64_t got);

}  // namespace deltarule::detail

#define DELTARULE_TRY(expression)                                        \
  do {                                                                   \
    if (::deltarule::detail::Status tried = (expression); !tried.ok()) { \
      return tried;                                                      \
    }                                                                    \
  } while (false)
