// Seeded random calls of every entry point. Together they launch every GPU kernel, so this is also
// the program to run under compute-sanitizer. DELTARULE_TEST_SEEDS="3 17" runs only those seeds.
#include <cstdlib>
#include <iterator>
#include <numeric>
#include <random>
#include <sstream>
#include <string_view>
#include <tuple>

#include "core/elements.hpp"
#include "core/views.hpp"
#include "random/call.hpp"
#include "support.hpp"

namespace deltarule::test {
namespace {

std::vector<uint32_t> seeds(size_t count) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets the environment.
  if (const char* chosen = std::getenv("DELTARULE_TEST_SEEDS")) {
    std::istringstream words(chosen);
    return {std::istream_iterator<uint32_t>(words), {}};
  }
  std::vector<uint32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

class SeededCall {
 public:
  SeededCall(Use use, Freedom freedom, uint32_t seed, deltarule_device device)
      : device_(device),
        engine_(seed),
        choices_{[this](int64_t low, int64_t high) {
          return low + static_cast<int64_t>(engine_() % (high - low + 1));
        }},
        call_(use, freedom, choices_, [device](std::span<const std::byte> bytes) {
          auto memory = allocate(device, bytes.size());
          copy(device, memory.get(), bytes.data(), bytes.size());
          return memory;
        }) {}

  // The oracle. The reference has no drafts or layer; the Python tests hold those to it.
  void run_plainly() {
    const bool serves = call_.args.drafts != nullptr || call_.args.layer != nullptr;
    call_.args.algorithm = serves ? DELTARULE_ALGORITHM_RECURRENT : DELTARULE_ALGORITHM_REFERENCE;
    deltarule_context context = cpu_context(1);
    context.isa = DELTARULE_ISA_BASELINE;
    ASSERT_EQ(call_.run(context), DELTARULE_OK) << deltarule_last_error();
  }

  void run() {
    deltarule_context context = context_for(device_);
    context.threads = 1;
    if (device_ == DELTARULE_CUDA && choices_.one_in(4)) {
      context.isa = DELTARULE_ISA_SM80;
    }
    deltarule_plan plan{};
    const deltarule_status status = call_.plan(context, plan);
    exceeds_gpu_ = status == DELTARULE_UNSUPPORTED &&
                   std::string_view(deltarule_last_error()).starts_with("drafts: expected a log");
    if (exceeds_gpu_) {
      return;
    }
    ASSERT_EQ(status, DELTARULE_OK) << deltarule_last_error();
    workspace_ = allocate(device_, plan.workspace_bytes);
    context.workspace = workspace_.get();
    context.workspace_bytes = plan.workspace_bytes;
    kernel_ = plan.kernel;
    ASSERT_EQ(call_.run(context), DELTARULE_OK) << deltarule_last_error();
  }

  [[nodiscard]] Floats read(const Result& result) const {
    std::vector<int32_t> words(result.elements);
    copy(device_, words.data(), result.data, result.elements * detail::element_bytes(result.dtype));
    Floats values(words.begin(), words.end());
    for (int64_t index = 0; result.dtype != DELTARULE_I32 && index < result.elements; ++index) {
      values[index] = detail::load_double(words.data(), result.dtype, index);
    }
    return values;
  }

  [[nodiscard]] const std::vector<Result>& results() const { return call_.results(); }
  [[nodiscard]] const deltarule_args& args() const { return call_.args; }
  [[nodiscard]] const char* kernel() const { return kernel_; }
  // A long log of wide heads may not fit in shared memory, which is a stated limit.
  [[nodiscard]] bool exceeds_gpu() const { return exceeds_gpu_; }

 private:
  deltarule_device device_;
  std::mt19937_64 engine_;
  Choices choices_;
  RandomCall call_;
  std::shared_ptr<void> workspace_;
  const char* kernel_ = "";
  bool exceeds_gpu_ = false;
};

// Poison must be where the oracle left it, and nowhere else. A result that nearly cancels, as a
// narrow head's may, is measured against `floor` instead of its own size.
double error_of(const Floats& actual, const Floats& expected, double floor) {
  double error = 0;
  double norm = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    if (std::isnan(actual[index]) != std::isnan(expected[index])) {
      return INFINITY;
    }
    if (!std::isnan(expected[index])) {
      error += std::pow(double{actual[index]} - expected[index], 2);
      norm += std::pow(double{expected[index]}, 2);
    }
  }
  return std::sqrt(error) / std::max(std::sqrt(norm), floor);
}

// a_log's and dt_bias's gradients sum g's over the tokens, and so are near zero below its size.
// The norm cancels a lone token's dO . O in g's, which is then near zero below that product's size.
double gradient_floor(const SeededCall& oracle, std::string_view name) {
  const deltarule_args& args = oracle.args();
  if (name == "gradients.g" && args.layer != nullptr && args.layer->norm_gate.rank != 0) {
    return std::max(0.5, std::sqrt(static_cast<double>(args.v.shape[3])) / 4);
  }
  double squares = 0;
  for (const Result& result : oracle.results()) {
    if (result.name == std::string_view("gradients.g") &&
        (name == "gradients.a_log" || name == "gradients.dt_bias")) {
      for (const float term : oracle.read(result)) {
        squares += std::isnan(term) ? 0 : double{term} * term;
      }
    }
  }
  return std::max(0.5, 4 * std::sqrt(squares));
}

class RandomCalls : public testing::TestWithParam<std::tuple<deltarule_device, Use>> {
 protected:
  void SetUp() override { SKIP_WITHOUT(device_); }

  const deltarule_device device_ = std::get<0>(GetParam());
  const Use use_ = std::get<1>(GetParam());
  const bool on_gpu_ = device_ == DELTARULE_CUDA;
};

TEST_P(RandomCalls, MatchTheOracle) {
  // Twice the ordinary bf16 bound, since the oracle's results are rounded too.
  constexpr double kSixteenBitBound = 1e-2;
  const bool backward = is_backward(use_);
  for (const uint32_t seed : seeds(on_gpu_ ? 200 : 60)) {
    SeededCall oracle(use_, {.large = on_gpu_}, seed, DELTARULE_CPU);
    SeededCall call(use_, {.large = on_gpu_}, seed, device_);
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    ASSERT_NO_FATAL_FAILURE(call.run());
    if (call.exceeds_gpu()) {
      ASSERT_GT(call.args().q.shape[3] + call.args().v.shape[3], 256);
      continue;
    }
    ASSERT_NO_FATAL_FAILURE(oracle.run_plainly());
    const deltarule_args& args = call.args();
    for (size_t index = 0; index < call.results().size(); ++index) {
      const Result& result = call.results()[index];
      // With a log, the second call starts from a state that the first has rounded.
      const bool wide = args.q.dtype == DELTARULE_F32 && result.dtype == DELTARULE_F32 &&
                        (use_ != Use::kLog || args.final_state.dtype == DELTARULE_F32);
      const double bound = result.dtype == DELTARULE_I32 ? 0
                           : wide                        ? kHardCaseBound
                                                         : kSixteenBitBound;
      EXPECT_LE(error_of(call.read(result), oracle.read(oracle.results()[index]),
                         backward ? gradient_floor(oracle, result.name) : 0.01),
                backward ? 2 * bound : bound)
          << result.name << " from " << call.kernel() << ", K " << args.q.shape[3] << ", V "
          << args.v.shape[3] << ", B " << args.q.shape[0] << ", T " << args.q.shape[1];
    }
  }
}

// A stray access fails the read on a GPU, and shows under a sanitizer on either device.
TEST_P(RandomCalls, SurviveWildIndices) {
  for (const uint32_t seed : seeds(on_gpu_ ? 100 : 30)) {
    SeededCall call(use_, {.large = on_gpu_, .wild_indices = true}, seed, device_);
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    ASSERT_NO_FATAL_FAILURE(call.run());
    const float faults = call.read(call.results().front()).front();
    ASSERT_TRUE(faults >= 0 && faults < 2 * DELTARULE_FAULT_DRAFTS);
  }
}

std::string name_of(const testing::TestParamInfo<RandomCalls::ParamType>& info) {
  constexpr const char* kUses[] = {"Plain", "Drafts", "Log", "Layer", "Backward", "LayerBackward"};
  const auto [device, use] = info.param;
  return device_name({device, 0}) + kUses[static_cast<int>(use)];
}

INSTANTIATE_TEST_SUITE_P(, RandomCalls,
                         testing::Combine(testing::Values(DELTARULE_CPU, DELTARULE_CUDA),
                                          testing::Values(Use::kPlain, Use::kDrafts, Use::kLog,
                                                          Use::kLayer, Use::kBackward,
                                                          Use::kLayerBackward)),
                         name_of);

}  // namespace
}  // namespace deltarule::test
