// A libFuzzer target in two halves. It builds a small call whose tensors are exactly as large as
// their views and whose indices are arbitrary, and runs it on the CPU, where a sanitizer sees any
// stray access. Then it overwrites fields with arbitrary values, and checks and plans the result.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <vector>

#include "api/checks.hpp"
#include "deltarule/deltarule.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail {
namespace {

void require(bool holds, const char* claim) {
  if (!holds) {
    std::fprintf(stderr, "failed: %s (%s)\n", claim, deltarule_last_error());
    std::abort();
  }
}

class CallBuilder {
 public:
  explicit CallBuilder(FuzzedDataProvider& input) : input_(input) {}

  deltarule_args build() {
    args_.struct_size = sizeof(args_);
    args_.flags = between(0, 63) & ~DELTARULE_HAS_GATE_CAP;
    args_.scale = args_.state_limit = 1;
    args_.padding_slot = between(0, 2);
    args_.head_mapping = between(0, 1);
    args_.state_layout = between(0, 1);
    args_.algorithm = between(0, 3);
    add_tokens();
    add_states();
    return args_;
  }

 private:
  int64_t between(int64_t low, int64_t high) { return input_.ConsumeIntegralInRange(low, high); }
  bool maybe() { return input_.ConsumeBool(); }

  // Axes other than the last may be padded or reversed.
  deltarule_tensor tensor(int32_t dtype, const std::vector<int64_t>& shape) {
    deltarule_tensor view{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
    int64_t span = 1;
    int64_t origin = 0;
    for (int32_t axis = view.rank - 1; axis >= 0; --axis) {
      const int64_t style = axis == view.rank - 1 ? 0 : between(0, 3);
      const int64_t step = span + style % 2;
      const int64_t reach = step * std::max<int64_t>(shape[axis] - 1, 0);
      view.shape[axis] = shape[axis];
      view.stride[axis] = style >= 2 ? -step : step;
      origin += style >= 2 ? reach : 0;
      span += reach;
    }
    memory_.push_back(std::make_unique<char[]>(span * element_bytes(dtype)));
    view.data = memory_.back().get() + origin * element_bytes(dtype);
    return view;
  }

  deltarule_tensor indices(const std::vector<int64_t>& shape, int64_t highest) {
    const deltarule_tensor view = tensor(DELTARULE_I64, shape);
    const int64_t columns = view.rank == 2 ? shape[1] : 1;
    for (int64_t index = 0; index < shape[0] * columns; ++index) {
      const int64_t value = between(-2, highest + 1);
      static_cast<int64_t*>(view.data)[index / columns * view.stride[0] + index % columns] =
          value == -2 ? input_.ConsumeIntegral<int64_t>() : value;
    }
    return view;
  }

  void add_tokens() {
    const bool packed = maybe();
    const int64_t batch = packed ? 1 : between(0, 3);
    const int64_t qk_heads = between(1, 2);
    const auto dtype = static_cast<int32_t>(between(DELTARULE_F32, DELTARULE_F16));
    tokens_ = between(0, 20);
    sequences_ = packed ? between(0, 3) : batch;
    heads_ = qk_heads * between(0, 2);
    key_dim_ = between(1, 40);
    value_dim_ = between(1, 40);
    const auto gate = [&](int64_t channels) {
      std::vector shape{batch, tokens_, maybe() ? heads_ : qk_heads, channels};
      shape.resize(channels == 0 ? 3 : 4);
      return tensor(maybe() ? dtype : DELTARULE_F32, shape);
    };
    args_.q = tensor(dtype, {batch, tokens_, qk_heads, key_dim_});
    args_.k = tensor(dtype, {batch, tokens_, qk_heads, key_dim_});
    args_.v = tensor(dtype, {batch, tokens_, heads_, value_dim_});
    args_.out = tensor(dtype, {batch, tokens_, heads_, value_dim_});
    if (maybe()) {
      args_.g = gate(maybe() ? key_dim_ : 0);
    }
    if (present(args_.g) && maybe()) {
      args_.gate_activation = DELTARULE_GATE_SOFTPLUS;
      args_.a_log = tensor(dtype, {args_.g.shape[2]});
      args_.dt_bias = args_.g.rank == 4 ? tensor(dtype, {args_.g.shape[2], key_dim_}) : args_.a_log;
    }
    if (maybe()) {
      args_.beta = gate(maybe() ? key_dim_ : 0);
    }
    if (args_.beta.rank == 4) {
      args_.w = gate(value_dim_);
    }
    if (packed) {
      args_.cu_seqlens = indices({sequences_ + 1}, tokens_);
    }
  }

  deltarule_tensor states(std::vector<int64_t> shape) {
    const bool key_major = args_.state_layout == DELTARULE_STATE_KV;
    shape.insert(shape.end(),
                 {heads_, key_major ? key_dim_ : value_dim_, key_major ? value_dim_ : key_dim_});
    return tensor(maybe() ? DELTARULE_F32 : DELTARULE_BF16, shape);
  }

  void add_states() {
    const bool pooled = maybe();
    const int64_t slots = pooled ? between(0, 4) : sequences_;
    args_.faults = tensor(DELTARULE_I32, {1});
    if (pooled) {
      args_.read_slots = indices({sequences_}, slots);
      args_.write_slots = maybe() ? indices({sequences_}, slots) : deltarule_tensor{};
      args_.has_initial_state = indices({sequences_}, 0);
    }
    if (maybe()) {
      args_.initial_state = states({slots});
    }
    args_.final_state = maybe() ? args_.initial_state : states({slots});
    if (maybe()) {
      const int64_t count = between(0, 2);
      args_.checkpoints = states({slots});
      args_.checkpoint_positions = indices({sequences_, count}, tokens_);
      args_.checkpoint_slots = indices({sequences_, count}, slots);
    }
    if (maybe()) {
      const int64_t depth = present(args_.cu_seqlens) ? between(0, 4) : tokens_;
      const bool slot_per_token = maybe();
      args_.token_states = slot_per_token ? states({slots}) : states({slots, depth});
      args_.token_slots =
          slot_per_token ? indices({sequences_, depth}, slots) : indices({sequences_}, slots);
    }
  }

  FuzzedDataProvider& input_;
  deltarule_args args_{};
  std::vector<std::unique_ptr<char[]>> memory_;
  int64_t sequences_ = 0, tokens_ = 0, heads_ = 0, key_dim_ = 0, value_dim_ = 0;
};

void run_on_cpu(const deltarule_args& args, FuzzedDataProvider& input) {
  deltarule_context context = cpu_context(1);
  context.isa = input.ConsumeIntegralInRange<int32_t>(DELTARULE_ISA_BEST, DELTARULE_ISA_AVX512);
  const deltarule_status status = deltarule_forward(&args, &context);
  require(status == DELTARULE_OK || status == DELTARULE_UNSUPPORTED, "a valid call is accepted");
}

// Leaves `drafts` and `layer` null: no check can tell whether a host pointer may be read.
void corrupt(deltarule_args& args, FuzzedDataProvider& input) {
  constexpr size_t kWords = offsetof(deltarule_args, drafts) / sizeof(int64_t);
  while (input.remaining_bytes() > 0) {
    const auto value = input.ConsumeIntegral<int64_t>() >> input.ConsumeIntegralInRange(0, 63);
    if (input.ConsumeBool()) {
      const auto word = input.ConsumeIntegralInRange<size_t>(0, kWords - 1);
      std::memcpy(reinterpret_cast<char*>(&args) + word * sizeof(value), &value, sizeof(value));
      continue;
    }
    // One size everywhere, so that huge calls get past the checks of agreement.
    const int axis = input.ConsumeIntegralInRange(0, 3);
    for (deltarule_tensor* rows :
         {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.w, &args.out}) {
      rows->shape[axis] = value;
    }
  }
}

void plan_everywhere(const deltarule_args& args) {
  deltarule_plan plan{};
  plan.struct_size = sizeof(plan);
  if (deltarule_plan_forward(&args, nullptr, &plan) != DELTARULE_OK) {
    require(std::strstr(deltarule_last_error(), ": ") != nullptr, "a refusal names its argument");
  }
  Problem problem;
  Regions regions;
  if (!check_tokens(args, problem, regions).ok() || !check_results(args, problem, regions).ok() ||
      !check_states(args, problem, regions).ok()) {
    return;
  }
  for (const Chip& chip : {Chip{80, 108, 166912}, Chip{86, 1, 101376}, Chip{90, 132, 232448}}) {
    CudaPlan cuda;
    if (plan_cuda(problem, chip, static_cast<deltarule_algorithm>(args.algorithm),
                  DELTARULE_ISA_BEST, cuda)
            .ok()) {
      require(cuda.workspace_bytes <= INT64_MAX, "the workspace's size has not wrapped");
      require(cuda.kernel != CudaKernel::kSm90Chunked || chip.capability == 90,
              "only Hopper gets Hopper's kernel");
    }
  }
}

}  // namespace
}  // namespace deltarule::detail

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace detail = deltarule::detail;
  FuzzedDataProvider input(data, size);
  detail::CallBuilder builder(input);
  deltarule_args args = builder.build();
  detail::run_on_cpu(args, input);
  detail::corrupt(args, input);
  detail::plan_everywhere(args);
  return 0;
}
