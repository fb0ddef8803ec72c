#pragma once

#include <string>

#include "deltarule/deltarule.h"

namespace deltarule::detail {

// The result of a step that can refuse. Success allocates nothing.
struct [[nodiscard]] Status {
  deltarule_status code = DELTARULE_OK;
  std::string message;

  [[nodiscard]] bool ok() const { return code == DELTARULE_OK; }
};

}  // namespace deltarule::detail

#define DELTARULE_TRY(expression)                                        \
  do {                                                                   \
    if (::deltarule::detail::Status tried = (expression); !tried.ok()) { \
      return tried;                                                      \
    }                                                                    \
  } while (false)
