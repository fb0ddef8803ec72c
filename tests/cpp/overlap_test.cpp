#include <algorithm>
#include <random>
#include <set>

#include "api/regions.hpp"
#include "core/views.hpp"
#include "support.hpp"

namespace deltarule::test {
namespace {

using detail::Access;

// Nothing is read at these addresses.
float* address(int64_t element) { return reinterpret_cast<float*>(0x10000000 + 4 * element); }

bool accepted(const deltarule_tensor& written, const deltarule_tensor& read, bool pools = false) {
  detail::Regions regions;
  regions.add("written", written, pools ? Access::kWritePool : Access::kWrite);
  regions.add("read", read, pools ? Access::kReadPool : Access::kRead);
  return regions.check_overlap().ok();
}

std::multiset<int64_t> bytes_of(const deltarule_tensor& tensor) {
  const int64_t size = detail::element_bytes(tensor.dtype);
  std::multiset<int64_t> bytes;
  for (int64_t flat = 0; flat < tensor.shape[0] * tensor.shape[1] * tensor.shape[2]; ++flat) {
    auto place = reinterpret_cast<int64_t>(tensor.data);
    for (int64_t axis = 0, rest = flat; axis < 3; rest /= tensor.shape[axis++]) {
      place += rest % tensor.shape[axis] * tensor.stride[axis] * size;
    }
    for (int64_t byte = 0; byte < size; ++byte) {
      bytes.insert(place + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 engine(1);
  const auto between = [&](int low, int high) -> int64_t {
    return std::uniform_int_distribution(low, high)(engine);
  };
  const auto random_view = [&] {
    deltarule_tensor view =
        View(address(between(0, 12)), {between(1, 3), between(1, 3), between(1, 3)},
             {between(-40, 40), between(-9, 9), between(-2, 2)});
    view.dtype = between(0, 1) == 0 ? DELTARULE_F32 : DELTARULE_BF16;
    return view;
  };
  int apart = 0;
  int overlapping = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const deltarule_tensor written = random_view();
    if (!accepted(written, {})) {
      continue;
    }
    const deltarule_tensor read = random_view();
    const std::multiset<int64_t> bytes = bytes_of(written);
    ASSERT_EQ(std::ranges::adjacent_find(bytes), bytes.end()) << "trial " << trial;
    const bool shared =
        std::ranges::any_of(bytes_of(read), [&](int64_t byte) { return bytes.contains(byte); });
    ASSERT_EQ(accepted(written, read), !shared) << "trial " << trial;
    ++(shared ? overlapping : apart);
  }
  EXPECT_GT(apart, 2000);
  EXPECT_GT(overlapping, 2000);
}

TEST(Overlap, SlicesOfALargeFusedBufferAreApart) {
  constexpr int64_t kTokens = 1 << 20;
  constexpr int64_t kRow = 12288;
  const auto slice = [](int64_t first, int64_t heads) {
    return View(address(first), {8, kTokens, heads, 128}, {kTokens * kRow, kRow, 128, 1});
  };
  EXPECT_TRUE(accepted(slice(8192, 32), slice(4096, 32)));
  EXPECT_TRUE(accepted(slice(8192, 32), slice(0, 16)));
  EXPECT_FALSE(accepted(slice(8191, 32), slice(4096, 32)));
  EXPECT_FALSE(accepted(slice(8193, 32), slice(0, 16)));
  const View flat_rows(address(0), {8 * kTokens, 8192}, {kRow, 1});
  EXPECT_TRUE(accepted(slice(8192, 32), flat_rows));
}

TEST(Overlap, PoolsAreTheSameViewOrApart) {
  constexpr int64_t kState = 32 * 128 * 128;
  const auto pool = [](int64_t first, int64_t slots, int64_t page) {
    return View(address(first), {slots, 32, 128, 128}, {page, 128 * 128, 128, 1});
  };
  EXPECT_TRUE(accepted(pool(0, 5000, 2 * kState), pool(0, 5000, 2 * kState), true));
  EXPECT_TRUE(accepted(pool(0, 10, 2 * kState), pool(0, 5000, 2 * kState), true));
  EXPECT_TRUE(accepted(pool(kState, 5000, 2 * kState), pool(0, 5000, 2 * kState), true));
  EXPECT_FALSE(accepted(pool(0, 5000, 2 * kState), pool(0, 5000, kState), true));
  EXPECT_FALSE(accepted(pool(kState, 5000, kState), pool(0, 5000, kState), true));
  EXPECT_FALSE(accepted(pool(0, 5000, kState), pool(0, 5000, kState), false));
}

}  // namespace
}  // namespace deltarule::test
