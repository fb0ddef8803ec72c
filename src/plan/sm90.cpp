#include "plan/sm90.hpp"

namespace deltarule::detail {

bool sm90_accepts(const Problem& /*problem*/, const Chip& /*chip*/) { return false; }

Sm90Plan plan_sm90(const Problem& /*problem*/, const Chip& /*chip*/) { return {}; }

}  // namespace deltarule::detail
