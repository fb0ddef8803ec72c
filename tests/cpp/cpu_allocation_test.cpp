// Counts this program's calls of malloc. A sanitizer has its own, which must stay.
#include <atomic>

#include "support.hpp"

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__clang__)
namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

extern "C" {
void* __libc_malloc(size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

DELTARULE_API void* malloc(size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}
DELTARULE_API void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  ++allocations;
  return __libc_memalign(alignment, bytes);
}
}

namespace deltarule::test {
namespace {

int64_t allocations_in(const deltarule_args& args, int32_t threads) {
  forward(args, cpu_context(threads));  // OpenMP starts its threads once
  forward(args, cpu_context(threads));
  const int64_t before = allocations;
  forward(args, cpu_context(threads));
  return allocations - before;
}

TEST(CpuAllocation, NoneInADecodeCall) {
  for (const int32_t threads : {1, 2}) {
    for (const int64_t dim : {5, 128, 512}) {
      for (const int64_t tokens : {1, 4}) {
        const Call call({.tokens = tokens, .key_dim = dim, .value_dim = dim});
        EXPECT_EQ(allocations_in(call.args, threads), 0) << dim << " x " << tokens;
      }
    }
  }
}

TEST(CpuAllocation, NoneInAPackedInvariantDecode) {
  Call call({.batch = 1, .tokens = 9, .states = 9});
  const int32_t offsets[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  call.args.cu_seqlens = View(offsets, {10});
  call.args.flags = DELTARULE_INVARIANT;
  EXPECT_EQ(allocations_in(call.args, 1), 0);
}

TEST(CpuAllocation, APrefillIsSeenToAllocate) {
  EXPECT_GT(allocations_in(Call({.tokens = 64}).args, 1), 0);
}

}  // namespace
}  // namespace deltarule::test
#endif
