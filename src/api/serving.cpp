#include "api/checks.hpp"

namespace deltarule::detail {

Status check_serving(const deltarule_args& args, Problem& /*problem*/, Regions& /*regions*/) {
  return {DELTARULE_UNSUPPORTED, args.drafts != nullptr ? "drafts: not built" : "layer: not built"};
}

}  // namespace deltarule::detail
