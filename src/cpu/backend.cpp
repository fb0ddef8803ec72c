#include "cpu/backend.hpp"

namespace deltarule::detail::cpu {

bool supports(deltarule_isa /*isa*/) { return false; }

Status choose(const Problem& /*problem*/, deltarule_algorithm /*algorithm*/, deltarule_isa /*isa*/,
              Choice& /*choice*/) {
  return {DELTARULE_UNSUPPORTED, "algorithm: the CPU vector kernels are not built"};
}

Status forward(const Problem& /*problem*/, const Choice& /*choice*/,
               const deltarule_context& /*context*/) {
  return {DELTARULE_UNSUPPORTED, "algorithm: the CPU vector kernels are not built"};
}

}  // namespace deltarule::detail::cpu
