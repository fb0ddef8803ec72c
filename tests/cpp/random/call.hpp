// A valid call with every size, type, layout and option left to `Choices`. The same choices give
// the same call on any device.
#pragma once

#include "deltarule/backward.h"
#include "deltarule/serving.h"
#include "tensors.hpp"

namespace deltarule::test {

enum class Use : uint8_t { kPlain, kDrafts, kLog, kLayer, kBackward, kLayerBackward };

constexpr bool is_backward(Use use) { return use >= Use::kBackward; }

struct Freedom {
  bool large = false;  // sizes that reach the tuned kernels
  // Any value in any index tensor or log.
  bool wild_indices = false;
};

class RandomCall {
 public:
  RandomCall(Use use, Freedom freedom, const Choices& choices, Upload upload);
  RandomCall(const RandomCall&) = delete;
  RandomCall& operator=(const RandomCall&) = delete;

  deltarule_status plan(const deltarule_context& context, deltarule_plan& plan) const;
  // With a log: two calls, so that the second accepts from the first, and then a flush.
  [[nodiscard]] deltarule_status run(const deltarule_context& context) const;

  [[nodiscard]] const std::vector<Result>& results() const { return tensors_.results(); }

  deltarule_args args{};
  deltarule_drafts drafts{};
  deltarule_layer layer{};
  deltarule_flush_args flush{};
  deltarule_gradients gradients{};

 private:
  void choose_dims();
  void choose_rows();
  void add_tokens();
  void add_gates();
  void add_states();
  void add_checkpoints();
  void add_token_states();
  void add_drafts();
  void add_log();
  void add_layer();
  void add_gradients();

  [[nodiscard]] int32_t gate_type() const;
  [[nodiscard]] Shape state_shape(Shape leading) const;
  deltarule_tensor result(const char* name, const deltarule_tensor& made_last);
  deltarule_tensor indices(const Shape& shape, std::vector<int64_t> values);
  // Distinct entries of a pool, counting down from `end`, with a few that pad or lie outside it.
  deltarule_tensor slots(const Shape& shape, int64_t end);

  Use use_;
  Freedom freedom_;
  const Choices& choices_;
  Tensors tensors_;
  int32_t dtype_ = 0;
  int32_t state_type_ = 0;
  int64_t batch_ = 0, tokens_ = 0, sequences_ = 0, longest_ = 0;
  int64_t qk_heads_ = 0, value_heads_ = 0, key_dim_ = 0, value_dim_ = 0;
  std::vector<int64_t> lengths_;
};

}  // namespace deltarule::test
