// Times the op and its state copy in ggml's CUDA back end, with and without us, by graph replay.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda_switch.hpp"
#include "op_graph.hpp"

namespace {

constexpr int kCopies = 100;  // of the op in one graph, so that the graph's launch does not count
constexpr int kRounds = 7;    // the median is a replay: only the first two rounds are not

double microseconds(const Graph& graph, bool ours) {
  use_deltarule(ours);
  const ggml_backend_ptr gpu(ggml_backend_init_best());
  const uint64_t earlier_ops = ggml_cuda_deltarule_op_count();
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    if (ggml_backend_graph_compute(gpu.get(), graph.graph()) != GGML_STATUS_SUCCESS) {
      return NAN;
    }
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count() / kCopies);
  }
  std::ranges::sort(times);
  return (ggml_cuda_deltarule_op_count() > earlier_ops) == ours ? times[kRounds / 2] : NAN;
}

// False if the op did not go where it was sent.
bool print_times(const Case& shape, ggml_backend_t gpu) {
  Graph graph(shape);
  graph.place_on(gpu);
  const int nodes = ggml_graph_n_nodes(graph.graph());
  for (int index = 0; index < (kCopies - 1) * nodes; ++index) {
    ggml_graph_add_node(graph.graph(), ggml_graph_node(graph.graph(), index));
  }
  const double own = microseconds(graph, false);
  const double ours = microseconds(graph, true);
  std::printf(" |%8.1f %7.1f %5.2fx", own, ours, own / ours);
  return !std::isnan(own / ours);
}

}  // namespace

int main() {
  const ggml_backend_ptr gpu(ggml_backend_init_best());
  std::printf("%-24s |%-23s |%s\n", "microseconds: ggml, ours", " GDN 16/32", " KDA 32/32");
  bool passed = true;
  struct Row {
    int sequences, tokens, snapshots;
  };
  for (const Row& row : std::vector<Row>{{1, 1, 1},
                                         {8, 1, 1},
                                         {1, 4, 4},
                                         {1, 16, 1},
                                         {1, 32, 1},
                                         {1, 48, 1},
                                         {1, 64, 1},
                                         {1, 128, 1},
                                         {1, 512, 1},
                                         {1, 512, 4}}) {
    std::printf("%d x %3d, %d snapshots    ", row.sequences, row.tokens, row.snapshots);
    for (const bool channel_decay : {false, true}) {
      passed &= print_times({.tokens = row.tokens,
                             .snapshots = row.snapshots,
                             .sequences = row.sequences,
                             .qk_heads = channel_decay ? 32 : 16,
                             .heads = 32,
                             .channel_decay = channel_decay,
                             .cached = true},
                            gpu.get());
    }
    std::printf("\n");
    std::fflush(stdout);
  }
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
