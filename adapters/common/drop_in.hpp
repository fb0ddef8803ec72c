// What the drop-ins share: their callers bring raw pointers and no workspace.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/status.hpp"
#include "deltarule/deltarule.hpp"

namespace deltarule::detail {

// Refuses sizes that are negative, or whose product no tensor may have. Any product of sizes that
// pass is safe from overflow.
Status check_sizes(const char* names, std::initializer_list<int64_t> sizes);

// `pointer + elements`, except that null stays null, for the call to refuse.
template <typename Element>
Element* advanced(Element* pointer, int64_t elements) {
  return pointer == nullptr ? nullptr : pointer + elements;
}

// Checks every call, then runs them in order. Finds workspace if the context has too little.
Status run_drop_in(std::span<deltarule_args> calls, const deltarule_context& context);

}  // namespace deltarule::detail
