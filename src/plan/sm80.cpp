#include "plan/sm80.hpp"

namespace deltarule::detail {

bool sm80_accepts(const Problem& /*problem*/, const Chip& /*chip*/) { return false; }

Sm80Plan plan_sm80(const Problem& /*problem*/, const Chip& /*chip*/) { return {}; }

}  // namespace deltarule::detail
