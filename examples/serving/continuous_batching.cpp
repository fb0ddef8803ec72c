// A continuous-batching loop on a pool of states. Each step is one call, which mixes pieces of
// prompts with decodes. On a GPU, the same loop takes device pointers and a cuda_context with the
// workspace that plan_forward asks for.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <deltarule/deltarule.hpp>
#include <deque>
#include <exception>
#include <random>
#include <vector>

namespace {

using deltarule::View;

constexpr int64_t kSlots = 3;
constexpr int64_t kHeads = 4;
constexpr int64_t kDim = 64;
constexpr int32_t kLongestPiece = 64;

struct Request {
  int32_t prompt = 0;  // tokens
  int32_t answer = 0;
  int32_t done = 0;
  int32_t slot = -1;

  [[nodiscard]] int32_t next_length() const { return std::clamp(prompt - done, 1, kLongestPiece); }
  [[nodiscard]] bool finished() const { return done == prompt + answer; }
};

// Stands in for the model's projections.
std::vector<float> project(int64_t count) {
  static std::mt19937 generator(std::random_device{}());
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  std::generate(values.begin(), values.end(), [&] { return normal(generator); });
  return values;
}

// Runs the next tokens of every request, and returns how many there were.
int64_t step(std::vector<Request>& running, std::vector<float>& pool) {
  std::vector<int32_t> offsets = {0};
  std::vector<int32_t> slots;
  std::vector<uint8_t> continues;  // 0 ignores whatever the slot's last owner left in it
  for (Request& request : running) {
    offsets.push_back(offsets.back() + request.next_length());
    slots.push_back(request.slot);
    continues.push_back(request.done > 0 ? 1 : 0);
    request.done += request.next_length();
  }
  const auto count = static_cast<int64_t>(running.size());
  const int64_t tokens = offsets.back();
  const std::vector<float> qkv = project(tokens * 3 * kHeads * kDim);
  const std::vector<float> g = project(tokens * kHeads);
  const std::vector<float> beta = project(tokens * kHeads);
  std::vector<float> out(tokens * kHeads * kDim);

  const auto part = [&](int64_t index) {
    return View(qkv.data() + index * kHeads * kDim, {1, tokens, kHeads, kDim},
                {0, 3 * kHeads * kDim, kDim, 1});
  };
  deltarule::Args args(part(0), part(1), part(2), View(out.data(), {1, tokens, kHeads, kDim}));
  args.flags = DELTARULE_L2_NORM_QK;
  args.g = View(g.data(), {1, tokens, kHeads});
  args.gate_activation = DELTARULE_GATE_SOFTPLUS;
  args.beta = View(beta.data(), {1, tokens, kHeads});
  args.beta_activation = DELTARULE_BETA_SIGMOID;
  args.cu_seqlens = View(offsets.data(), {count + 1});
  args.initial_state = args.final_state = View(pool.data(), {kSlots, kHeads, kDim, kDim});
  args.read_slots = View(slots.data(), {count});
  args.has_initial_state = View(continues.data(), {count});
  deltarule::forward(args);
  return tokens;
}

void serve(std::deque<Request> waiting) {
  std::vector<float> pool(kSlots * kHeads * kDim * kDim);
  std::vector<Request> running;
  std::vector<int32_t> free_slots = {0, 1, 2};
  while (!waiting.empty() || !running.empty()) {
    for (; !waiting.empty() && !free_slots.empty(); waiting.pop_front(), free_slots.pop_back()) {
      running.emplace_back(waiting.front()).slot = free_slots.back();
    }
    const int64_t tokens = step(running, pool);
    std::printf("%zu sequences, %3d tokens\n", running.size(), static_cast<int>(tokens));
    const auto finished = std::partition(running.begin(), running.end(),
                                         [](const Request& each) { return !each.finished(); });
    std::for_each(finished, running.end(),
                  [&](const Request& each) { free_slots.push_back(each.slot); });
    running.erase(finished, running.end());
  }
}

}  // namespace

int main() {
  try {
    serve({{150, 4}, {20, 2}, {70, 6}, {1, 3}, {200, 2}});
  } catch (const std::exception& error) {
    std::printf("%s\n", error.what());
    return 1;
  }
}
