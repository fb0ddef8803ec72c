// A bad index is refused on the host, gives NaN on a GPU, and with `faults` gives zeros and a bit.
#include <algorithm>

#include "deltarule/serving.h"
#include "support.hpp"

namespace deltarule::test {
namespace {

using Indices = std::vector<int32_t>;

constexpr int64_t kHeads = 4;
constexpr int64_t kDim = 64;
constexpr int64_t kSlots = 4;
constexpr int64_t kSlotFloats = kHeads * kDim * kDim;

// Only the last sequence is faulty.
struct Case {
  const char* message;
  int32_t fault;
  int32_t last_offset = 3;  // in lengths
  int32_t last_read_slot = 2;
  int32_t last_write_slot = 2;
};

constexpr Case kValid{"", 0};
constexpr Case kFaults[] = {
    {.message = "cu_seqlens: expected offsets that rise from 0 to at most the number of tokens",
     .fault = DELTARULE_FAULT_CU_SEQLENS,
     .last_offset = 4},
    {.message = "cu_seqlens: expected offsets that rise from 0 to at most the number of tokens",
     .fault = DELTARULE_FAULT_CU_SEQLENS,
     .last_offset = 1},
    {.message = "read_slots: expected slots below the pool's 4 in entry 2, got 4",
     .fault = DELTARULE_FAULT_SLOT,
     .last_read_slot = 4},
    {.message = "write_slots: expected slots below the pool's 4 in entry 2, got 9",
     .fault = DELTARULE_FAULT_SLOT,
     .last_write_slot = 9}};

// Three packed sequences of one length, which update slots of a pool.
struct Batch : Call {
  Batch(deltarule_device device, int32_t length, const Case& c)
      : Call({1, 3 * length, 2, kHeads, kDim, kDim, kSlots}, device),
        offsets(device, {0, length, 2 * length, c.last_offset * length}),
        read_slots(device, {0, 1, c.last_read_slot}),
        write_slots(device, {0, 1, c.last_write_slot}),
        faults(device, {0}) {
    args.final_state = args.initial_state;
    args.cu_seqlens = View(offsets.data(), {4});
    args.read_slots = View(read_slots.data(), {3});
    args.write_slots = View(write_slots.data(), {3});
  }

  Buffer<int32_t> offsets, read_slots, write_slots, faults;
};

// The first two sequences are right. The last has `filler` for its output, and has stored nothing.
void expect_last_skipped(const Batch& batch, int32_t length, float filler) {
  const Batch valid(DELTARULE_CPU, length, kValid);
  Floats expected_pool = valid.initial_state.read();
  Args oracle = valid.args;
  oracle.algorithm = DELTARULE_ALGORITHM_REFERENCE;
  forward(oracle);
  std::copy_n(valid.initial_state.data(), 2 * kSlotFloats, expected_pool.begin());
  EXPECT_LE(relative_error(batch.initial_state.read(), expected_pool), kOrdinaryBound);

  const Floats out = batch.out.read();
  const size_t good = 2 * length * kHeads * kDim;
  EXPECT_LE(relative_error({out.data(), good}, {valid.out.data(), good}), kOrdinaryBound);
  EXPECT_TRUE(std::ranges::all_of(std::span(out).subspan(good), [&](float value) {
    return std::isnan(filler) ? std::isnan(value) : value == filler;
  }));
}

template <typename Arguments>
std::string index_refusal(const Arguments& args) {
  try {
    check_indices(args);
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), DELTARULE_INVALID_VALUE);
    return error.what();
  }
  return "accepted";
}

TEST(BadIndices, TheCpuRefusesThemAndWritesNothing) {
  for (const Case& c : kFaults) {
    const Batch batch(DELTARULE_CPU, 5, c);
    const Floats out = batch.out.read();
    const Floats pool = batch.initial_state.read();
    EXPECT_EQ(deltarule_forward(&batch.args, nullptr), DELTARULE_INVALID_VALUE);
    const std::string message = deltarule_last_error();
    EXPECT_TRUE(message.starts_with(c.message)) << message;
    EXPECT_NE(message.find("entry 2"), std::string::npos) << message;
    EXPECT_TRUE(same_bits(batch.out.read(), out) && same_bits(batch.initial_state.read(), pool));
  }
}

TEST(BadIndices, TheHostChecksThemWithoutTheOtherTensors) {
  const auto refusal = [](const Case& c) {
    Batch batch(DELTARULE_CPU, 5, c);
    Args& args = batch.args;
    args.q.data = args.out.data = args.initial_state.data = args.final_state.data = nullptr;
    return index_refusal(args);
  };
  EXPECT_EQ(refusal(kValid), "accepted");
  for (const Case& c : kFaults) {
    EXPECT_TRUE(refusal(c).starts_with(c.message)) << refusal(c);
  }
  EXPECT_EQ(refusal({.message = "", .fault = 0, .last_read_slot = 1}),
            "write_slots: expected no slot that one sequence writes and another uses, got slot 1 "
            "in entry 1, and in entry 2 of read_slots");
}

TEST(BadIndices, TheHostChecksAFlushWithoutItsPool) {
  auto flush = defaults<deltarule_flush_args>();
  flush.state = View<float, 4>(nullptr, {kSlots, kHeads, kDim, kDim});
  flush.log = View<float, 3>(nullptr, {kSlots, kHeads, deltarule_log_floats(kDim, kDim, 4)});
  const auto refusal = [&](const Indices& slots) {
    flush.slots = View(slots.data(), {std::ssize(slots)});
    return index_refusal(flush);
  };
  EXPECT_EQ(refusal({3, -1, 0}), "accepted");
  EXPECT_EQ(refusal({3, 4}), "slots: expected slots below the pool's 4 in entry 1, got 4");
  EXPECT_TRUE(refusal({3, 3}).starts_with("slots: expected no slot that one sequence writes"));
}

class Faults : public testing::TestWithParam<deltarule_device> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }
};

TEST_P(Faults, GiveZerosAndABit) {
  for (const int32_t length : {1, 70}) {
    for (const Case& c : kFaults) {
      SCOPED_TRACE(testing::Message() << length << " tokens, " << c.message);
      Batch batch(GetParam(), length, c);
      batch.args.faults = View(batch.faults.data(), {1});
      ASSERT_EQ(run_on(GetParam(), batch.args), DELTARULE_OK) << deltarule_last_error();
      EXPECT_EQ(batch.faults.read(), Indices{c.fault});
      expect_last_skipped(batch, length, 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Faults, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

TEST(BadIndices, AGpuGivesNanAndRefusesItsNextCall) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  watch_faults(0);
  for (const int32_t length : {1, 70}) {
    for (const Case& c : kFaults) {
      SCOPED_TRACE(testing::Message() << length << " tokens, " << c.message);
      const Batch batch(DELTARULE_CUDA, length, c);
      batch.out.write(Floats(batch.out.read().size(), 1));
      ASSERT_EQ(run_on(DELTARULE_CUDA, batch.args), DELTARULE_OK) << deltarule_last_error();
      expect_last_skipped(batch, length, NAN);

      const Batch next(DELTARULE_CUDA, length, kValid);
      const Floats untouched = next.out.read();
      EXPECT_EQ(run_on(DELTARULE_CUDA, next.args), DELTARULE_EARLIER_FAULT);
      EXPECT_NE(std::string(deltarule_last_error()).find("entry 2"), std::string::npos);
      EXPECT_TRUE(same_bits(next.out.read(), untouched));
      EXPECT_EQ(run_on(DELTARULE_CUDA, next.args), DELTARULE_OK) << deltarule_last_error();
    }
  }
}

TEST(BadIndices, AMissingGpuCannotBeWatched) {
  EXPECT_THROW(watch_faults(1000), Error);
  EXPECT_TRUE(std::string(deltarule_last_error()).starts_with("context.device"));
}

}  // namespace
}  // namespace deltarule::test
