// A call that one kernel cannot do runs in stages: a flush of the log, the
// convolution, the recurrence, and the norm in place. These give each stage its own view of the
// problem.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"

namespace deltarule::detail {

// A packed batch may hold sequences that are too long for the log that takes the others.
inline bool may_outgrow_log(const Problem& problem) {
  const Serving& serving = problem.serving;
  return serving.log.takes_tokens() && !serving.parents.present() &&
         problem.tokens > serving.log.capacity;
}

// Rows with the heads of `like`, `offset` bytes into `start`, which is null while planning. Each
// head has `channels` elements, and each token `pitch`.
inline TokenView rows_like(const Problem& problem, TokenView like, const void* start, size_t offset,
                           int32_t dtype, int64_t channels, int64_t pitch) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not start from null.
  like.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(start) + offset);
  like.dtype = dtype;
  like.head_stride = channels;
  like.token_stride = pitch;
  like.batch_stride = problem.tokens * pitch;
  return like;
}

// Where a trained layer's kernels also leave what passes between its stages, if anywhere.
struct Saves {
  TokenView q, k, v, out;  // in bf16
  bool has_unit_keys = false;
};

// Where the convolution leaves q, k and v.
struct Convolved {
  enum class Values : uint8_t {
    kInBuffer,
    kInOutput,  // which the recurrence then overwrites, row for row
    kUntouched  // the recurrence's kernel convolves them
  };

  void* buffer = nullptr;  // dense [B, T, channels()]; null while planning
  int32_t dtype = 0;       // of the buffer
  Values values = Values::kInBuffer;
  bool has_unit_keys = false;  // it applies the L2 norm to q and k too

  [[nodiscard]] int64_t channels(const Problem& problem) const {
    const int64_t value_channels = int64_t{problem.value_heads} * problem.value_dim;
    const int64_t all = problem.serving.convolution.channels;
    return all == 0 || values == Values::kInBuffer ? all : all - value_channels;
  }
  [[nodiscard]] size_t bytes(const Problem& problem) const {
    return static_cast<size_t>(problem.batch * problem.tokens * channels(problem)) *
           element_bytes(dtype);
  }
};

// The problem with the inputs that the convolution leaves.
inline Problem with_convolved_inputs(const Problem& problem, const Convolved& convolved) {
  Problem recurrence = problem;
  if (!problem.serving.convolution.present()) {
    return recurrence;
  }
  size_t offset = 0;
  const auto move = [&](TokenView& view, int64_t width) {
    view = rows_like(problem, view, convolved.buffer, offset, convolved.dtype, width,
                     convolved.channels(problem));
    offset += view.heads * width * element_bytes(view.dtype);
  };
  move(recurrence.q, problem.key_dim);
  move(recurrence.k, problem.key_dim);
  recurrence.l2_norm = problem.l2_norm && !convolved.has_unit_keys;
  if (convolved.values == Convolved::Values::kInBuffer) {
    move(recurrence.v, problem.value_dim);
  } else if (convolved.values == Convolved::Values::kInOutput) {
    recurrence.v = problem.out;
    recurrence.overwrites_values = true;
  }
  return recurrence;
}

inline Problem without_layer(const Problem& problem, const Convolved& convolved) {
  Problem recurrence = with_convolved_inputs(problem, convolved);
  recurrence.serving.convolution = {};
  recurrence.serving.norm = {};
  return recurrence;
}

// So few tokens are worth keeping in fp32 once convolved. Rounding would show wherever a token's
// q . k nearly cancels.
inline bool has_short_layer(const Problem& problem) {
  constexpr int64_t kLongestMean = 8;
  return !problem.invariant && ((problem.serving.logs_or_branches() && !may_outgrow_log(problem)) ||
                                problem.batch * problem.tokens <= kLongestMean * problem.sequences);
}

// The problem's sequences of more than `length` tokens. It is screened.
inline Problem longer_than(const Problem& problem, int64_t length) {
  Problem prompts = problem;
  prompts.stepped_length = length;
  return prompts;
}

}  // namespace deltarule::detail
