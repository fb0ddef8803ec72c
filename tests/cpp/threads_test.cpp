// CPU calls from many threads at once, and on the caller's pool.
#include <atomic>
#include <stdexcept>
#include <thread>

#include "support.hpp"

namespace deltarule::test {
namespace {

constexpr int kThreads = 8;

void spawn_threads(void* calls, int32_t count, void (*task)(void*, int32_t), void* task_data) {
  ++*static_cast<std::atomic<int>*>(calls);
  std::atomic<int32_t> next = 0;
  std::vector<std::jthread> workers(3);
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (int32_t index = next++; index < count; index = next++) {
        task(task_data, index);
      }
    });
  }
}

deltarule_context pool_context(std::atomic<int>& calls) {
  deltarule_context context = cpu_context(3);
  context.parallel_for = spawn_threads;
  context.pool = &calls;
  return context;
}

TEST(Threads, ConcurrentCallsGiveTheSameBits) {
  std::atomic<int> pool_calls = 0;
  for (const auto algorithm : {DELTARULE_ALGORITHM_RECURRENT, DELTARULE_ALGORITHM_CHUNKED}) {
    const Sizes sizes{.tokens = 70, .key_dim = 64, .value_dim = 64};
    Call alone(sizes);
    alone.args.algorithm = algorithm;
    forward(alone.args, cpu_context(1));

    std::vector<std::jthread> threads(kThreads);
    for (int index = 0; index < kThreads; ++index) {
      threads[index] = std::jthread([&, index] {
        Call call(sizes);
        call.args.algorithm = algorithm;
        const deltarule_context context =
            index % 3 == 0 ? pool_context(pool_calls) : cpu_context(index % 3);
        for (int repeat = 0; repeat < 3; ++repeat) {
          ASSERT_EQ(deltarule_forward(&call.args, &context), DELTARULE_OK);
          ASSERT_TRUE(same_bits(call.out.read(), alone.out.read()));
          ASSERT_TRUE(same_bits(call.final_state.read(), alone.final_state.read()));
        }
      });
    }
  }
  EXPECT_GT(pool_calls, 0);
}

TEST(Threads, EachHasItsOwnLastError) {
  std::vector<std::jthread> threads(kThreads);
  for (int index = 0; index < kThreads; ++index) {
    threads[index] = std::jthread([index] {
      Call call;
      call.args.algorithm = 100 + index;
      for (int repeat = 0; repeat < 200; ++repeat) {
        ASSERT_EQ(deltarule_forward(&call.args, nullptr), DELTARULE_INVALID_VALUE);
        std::this_thread::yield();
        ASSERT_TRUE(std::string(deltarule_last_error()).ends_with(std::to_string(100 + index)));
      }
    });
  }
}

TEST(Threads, APoolsExceptionBecomesAStatus) {
  const Call call({.tokens = 70, .key_dim = 64, .value_dim = 64});
  deltarule_context context = cpu_context(3);
  context.parallel_for = [](void*, int32_t, void (*)(void*, int32_t), void*) {
    throw std::runtime_error("the pool has stopped");
  };
  EXPECT_EQ(deltarule_forward(&call.args, &context), DELTARULE_DEVICE_ERROR);
  EXPECT_STREQ(deltarule_last_error(), "the pool has stopped");
}

}  // namespace
}  // namespace deltarule::test
