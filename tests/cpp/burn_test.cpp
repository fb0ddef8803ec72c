#include "deltarule/drop_ins.h"
#include "drop_in_oracle.hpp"

namespace deltarule::test {
namespace {

class Burn : public testing::TestWithParam<deltarule_device> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }

  static void expect_right(const Sizes& sizes) {
    SCOPED_TRACE(testing::Message() << sizes.tokens << " tokens of " << sizes.key_dim);
    constexpr float kScale = 0.3F;
    const int64_t per_key_head = sizes.tokens * sizes.key_dim;
    const int64_t per_value_head = sizes.tokens * sizes.value_dim;
    const int64_t matrix = sizes.key_dim * sizes.value_dim;
    const int64_t key_size = sizes.batch * sizes.qk_heads * per_key_head;
    const int64_t heads = sizes.batch * sizes.value_heads;
    const Floats q = unit_rows(1, key_size, sizes.key_dim);
    const Floats k = unit_rows(2, key_size, sizes.key_dim);
    const Floats g = uniform(3, key_size, -0.3F, 0);
    const Floats b = uniform(4, key_size, 0, 1);
    const Floats v = uniform(5, heads * per_value_head, -1, 1);
    const Floats w = uniform(6, heads * per_value_head, 0, 1);
    const Floats state = uniform(7, heads * matrix, -1, 1);

    Floats expected_out;
    Floats expected_state;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t key_head = head / (sizes.value_heads / sizes.qk_heads);
      Head dense(sizes.key_dim, sizes.value_dim);
      append(dense.q, q, key_head * per_key_head, per_key_head);
      append(dense.k, k, key_head * per_key_head, per_key_head);
      append(dense.g, g, key_head * per_key_head, per_key_head);
      append(dense.erase, b, key_head * per_key_head, per_key_head);
      append(dense.v, v, head * per_value_head, per_value_head);
      append(dense.write, w, head * per_value_head, per_value_head);
      append(dense.state, state, head * matrix, matrix);
      dense.run(kScale);
      append(expected_out, dense.out, 0, per_value_head);
      append(expected_state, dense.state, 0, matrix);
    }

    const deltarule_device device = GetParam();
    const deltarule_context context = context_for(device);
    const Buffer out(device, poison(heads * per_value_head));
    const Buffer in_place(device, state);
    check(deltarule_burn_fused_recurrent(
        &context, Buffer(device, q).data(), Buffer(device, k).data(), Buffer(device, v).data(),
        Buffer(device, g).data(), Buffer(device, b).data(), Buffer(device, w).data(), out.data(),
        in_place.data(), kScale, sizes.batch, sizes.qk_heads, sizes.tokens, sizes.key_dim,
        sizes.value_dim, sizes.value_heads));
    EXPECT_LE(relative_error(out.read(), expected_out), kOrdinaryBound);
    EXPECT_LE(relative_error(in_place.read(), expected_state), kOrdinaryBound);
  }
};

TEST_P(Burn, DecodeAndPrefill) {
  for (const int64_t tokens : {0, 1, 7, 150}) {
    expect_right({.tokens = tokens, .key_dim = 128, .value_dim = 128});
    expect_right(
        {.tokens = tokens, .qk_heads = 1, .value_heads = 3, .key_dim = 24, .value_dim = 50});
  }
}

TEST_P(Burn, RefusesNullPointers) {
  const deltarule_context context = context_for(GetParam());
  EXPECT_EQ(deltarule_burn_fused_recurrent(&context, nullptr, nullptr, nullptr, nullptr, nullptr,
                                           nullptr, nullptr, nullptr, 1, 1, 1, 1, 8, 8, 1),
            DELTARULE_INVALID_VALUE);
  EXPECT_STREQ(deltarule_last_error(), "q: expected a pointer to its elements, got null");
}

INSTANTIATE_TEST_SUITE_P(, Burn, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

}  // namespace
}  // namespace deltarule::test
