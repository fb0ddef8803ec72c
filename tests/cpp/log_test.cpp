// Any call takes a pool's log, and finds the slots that it uses up to date.
#include <functional>

#include "deltarule/serving.h"
#include "support.hpp"

namespace deltarule::test {
namespace {

constexpr int64_t kSlots = 2;
constexpr int64_t kHeads = 4;
constexpr int32_t kDim = 64;
constexpr int32_t kCapacity = 8;

Sizes sizes_of(int64_t tokens) { return {kSlots, tokens, 2, kHeads, kDim, kDim}; }

// A pool whose log holds three final tokens, beside the reference's pool after those tokens.
class Log : public testing::TestWithParam<deltarule_device> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(GetParam());
    const int64_t floats = deltarule_log_floats(kDim, kDim, kCapacity);
    log_ = std::make_unique<Buffer<float>>(GetParam(), Floats(kSlots * kHeads * floats));
    pool_ = std::make_unique<Call>(sizes_of(1), GetParam());
    drafts_.log = View(log_->data(), {kSlots, kHeads, floats});
    drafts_.log_mode = DELTARULE_LOG_DECODE;
    const Floats before = pool_->initial_state.read();
    expect_right(3);
    ASSERT_TRUE(same_bits(pool_->initial_state.read(), before)) << "the state lags";
  }

  // Runs a call with the log and the reference without, after `edit` has changed both.
  void expect_right(
      int64_t tokens, const std::function<void(Call&)>& edit = [](Call&) {}) {
    Call call(sizes_of(tokens), GetParam());
    call.args.initial_state = call.args.final_state = pool_->args.initial_state;
    call.args.drafts = &drafts_;
    edit(call);
    ASSERT_EQ(run_on(GetParam(), call.args), DELTARULE_OK) << deltarule_last_error();

    Call oracle(sizes_of(tokens));
    oracle.args.initial_state = oracle.args.final_state = oracle_pool_.args.initial_state;
    oracle.args.algorithm = DELTARULE_ALGORITHM_REFERENCE;
    edit(oracle);
    forward(oracle.args);
    EXPECT_LE(relative_error(call.out.read(), oracle.out.read()), kOrdinaryBound);
  }

  [[nodiscard]] double pool_error() const {
    return relative_error(pool_->initial_state.read(), oracle_pool_.initial_state.read());
  }

  void flush() const {
    auto args = defaults<deltarule_flush_args>();
    args.state = pool_->args.initial_state;
    args.log = drafts_.log;
    flush_log(args, context_for(GetParam()));
  }

  std::unique_ptr<Buffer<float>> log_;
  std::unique_ptr<Call> pool_;
  Call oracle_pool_{sizes_of(1)};
  deltarule_drafts drafts_ = defaults<deltarule_drafts>();
};

TEST_P(Log, APromptContinuesFromTheLoggedTokens) {
  expect_right(70);
  EXPECT_LE(pool_error(), kOrdinaryBound);
}

TEST_P(Log, TheFlushModeLeavesTheSlotsUpToDate) {
  drafts_.log_mode = DELTARULE_LOG_FLUSH;
  expect_right(1);
  EXPECT_LE(pool_error(), kOrdinaryBound);
}

TEST_P(Log, ANewRequestInheritsNothing) {
  expect_right(70, [](Call& call) { call.args.initial_state = {}; });
  expect_right(1);
  flush();
  EXPECT_LE(pool_error(), kOrdinaryBound);
}

TEST_P(Log, LogPoolSaysWhichStateItBelongsTo) {
  drafts_.log_pool = pool_->args.initial_state;
  expect_right(2, [](Call& call) { call.args.initial_state.data = call.initial_state.data(); });
  flush();
  EXPECT_LE(pool_error(), kOrdinaryBound);
}

TEST_P(Log, DraftsMayEndBeforeLogPool) {
  drafts_.struct_size = offsetof(deltarule_drafts, log_pool);
  drafts_.log_pool.dtype = -1;
  expect_right(1);
  flush();
  EXPECT_LE(pool_error(), kOrdinaryBound);
}

TEST_P(Log, ATreeCannotBeChunked) {
  Call call(sizes_of(1), GetParam());
  const Buffer<int32_t> parents(GetParam(), {-1, -1});
  drafts_.log_mode = DELTARULE_LOG_VERIFY;
  drafts_.parents = View(parents.data(), {kSlots, 1});
  call.args.initial_state = call.args.final_state = pool_->args.initial_state;
  call.args.drafts = &drafts_;
  call.args.algorithm = DELTARULE_ALGORITHM_CHUNKED;
  const deltarule_context context = context_for(GetParam());
  EXPECT_EQ(deltarule_forward(&call.args, &context), DELTARULE_UNSUPPORTED);
  EXPECT_TRUE(std::string(deltarule_last_error()).starts_with("algorithm: "));
}

INSTANTIATE_TEST_SUITE_P(, Log, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

}  // namespace
}  // namespace deltarule::test
