// The checked form of the serving options.
#pragma once

namespace deltarule::detail {

struct Serving {};

}  // namespace deltarule::detail
