// A call that one kernel cannot do runs in stages: the convolution into a buffer, a flush of the
// log, the recurrence, and the norm in place. These give each stage its own view of the problem.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/problem.hpp"

namespace deltarule::detail {

// Of a dense [B, T, C] buffer.
inline size_t convolved_bytes(const Problem& problem, int32_t dtype) {
  return static_cast<size_t>(problem.batch * problem.tokens) *
         problem.serving.convolution.channels * element_bytes(dtype);
}

// The problem without its layer. `convolved` is null while planning.
inline Problem without_layer(const Problem& problem, const void* convolved, int32_t dtype) {
  Problem recurrence = problem;
  recurrence.serving.convolution = {};
  recurrence.serving.norm = {};
  if (!problem.serving.convolution.present()) {
    return recurrence;
  }
  auto address = reinterpret_cast<uintptr_t>(convolved);
  for (TokenView* view : {&recurrence.q, &recurrence.k, &recurrence.v}) {
    view->data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    view->dtype = dtype;
    view->head_stride = view == &recurrence.v ? problem.value_dim : problem.key_dim;
    view->token_stride = problem.serving.convolution.channels;
    view->batch_stride = problem.tokens * view->token_stride;
    address += view->heads * view->head_stride * element_bytes(view->dtype);
  }
  return recurrence;
}

// The problem's sequences of more than `length` tokens. It is screened.
inline Problem longer_than(const Problem& problem, int64_t length) {
  Problem prompts = problem;
  prompts.stepped_length = length;
  return prompts;
}

// A packed batch may hold sequences that are too long for the log that takes the others.
inline bool may_outgrow_log(const Problem& problem) {
  const Serving& serving = problem.serving;
  return serving.log.takes_tokens() && !serving.parents.present() &&
         problem.tokens > serving.log.capacity;
}

}  // namespace deltarule::detail
