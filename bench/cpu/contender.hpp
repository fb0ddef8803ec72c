// What the CPU benchmark times. A peer is a shared library that exports make_contender.
#pragma once

#include "deltarule/deltarule.h"

namespace deltarule::bench {

class Contender {
 public:
  virtual ~Contender() = default;
  virtual void run() = 0;
  // The last run's output, dense like `args.out`.
  [[nodiscard]] virtual const void* output() const = 0;
};

}  // namespace deltarule::bench

// Null for a call that the peer does not cover. What this does, such as changing a layout, is not
// timed. Tensors are dense, heads are tiled, and each head's state is symmetric, so that a peer may
// read it in its own layout.
extern "C" DELTARULE_API deltarule::bench::Contender* make_contender(
    const deltarule_args& args, const deltarule_context& context);
