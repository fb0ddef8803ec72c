// Times the CPU kernels, peers and the machine's ceilings in turns, and prints each one's best.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <functional>
#include <string_view>

#include "ceilings.hpp"
#include "contender.hpp"
#include "deltarule/deltarule.hpp"
#include "inputs.hpp"

namespace deltarule::bench {
namespace {

constexpr const char* kUsage =
    "usage: cpu_bench [--peer LIBRARY.so]... [--seconds PER_ROW] [--thread-time] ROW...\n"
    "--thread-time counts the calling thread's CPU time: for one-thread rows on a busy machine.\n"
    "A row is one argument, of any of these words:\n";

struct Clock {
  clockid_t id = CLOCK_MONOTONIC;

  [[nodiscard]] double microseconds() const {
    timespec now{};
    clock_gettime(id, &now);
    return 1e6 * static_cast<double>(now.tv_sec) + 1e-3 * static_cast<double>(now.tv_nsec);
  }
};

struct Peer {
  std::string name;
  decltype(&make_contender) make;
};

Peer load_peer(const std::filesystem::path& path) {
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, "make_contender");
  if (function == nullptr) {
    throw std::invalid_argument(dlerror());  // NOLINT(concurrency-mt-unsafe): one thread
  }
  return {path.stem(), reinterpret_cast<decltype(&make_contender)>(function)};
}

struct Timer {
  std::string name;
  std::function<void()> run;
  double best = INFINITY;

  // Short calls are repeated, so that the later ones find their own data in the caches.
  void take_turn(Clock clock) {
    constexpr double kTurnMicroseconds = 1500;
    const double turn = clock.microseconds();
    do {
      const double start = clock.microseconds();
      run();
      best = std::min(best, clock.microseconds() - start);
    } while (clock.microseconds() - turn < kTurnMicroseconds);
  }
};

// A wrong result gets no time.
void check_output(const std::string& name, double error, int32_t dtype) {
  if (!(error < (dtype == DELTARULE_F32 ? 1e-5 : 5e-3))) {
    throw std::runtime_error(name + " is wrong: error " + std::to_string(error));
  }
}

void measure(const std::string& words, const std::vector<Peer>& peers, Clock clock,
             double seconds) {
  const Row row(words);
  Inputs inputs(row);
  const deltarule_args args = inputs.args();
  deltarule_context context = cpu_context(row.threads);
  context.isa = row.isa;

  enum Place : uint8_t { kCeiling, kOurs, kFirstPeer };
  const bool decode = row.tokens == 1;
  double burst_operations = 0;
  std::vector<Timer> timers(kFirstPeer);
  timers[kCeiling].run = [&] {
    if (decode) {
      sweep_in_place(context, inputs.states());
    } else {
      burst_operations = multiply_add_burst(context);
    }
  };
  timers[kOurs].run = [&] {
    for (int64_t state = 0; state < inputs.state_count(); ++state) {
      forward(inputs.args(state), context);
    }
  };
  timers[kOurs].run();
  check_output("deltarule", inputs.error_of(args.out.data), row.dtype);
  for (const Peer& peer : peers) {
    inputs.reset();
    if (const std::shared_ptr<Contender> contender{row.alone ? nullptr
                                                             : peer.make(args, context)}) {
      contender->run();
      check_output(peer.name, inputs.error_of(contender->output()), row.dtype);
      timers.push_back({peer.name, [contender] { contender->run(); }});
    }
  }

  const double start = clock.microseconds();
  do {
    for (Timer& timer : timers) {
      timer.take_turn(clock);
    }
  } while (clock.microseconds() - start < 1e6 * seconds);

  const double ours = timers[kOurs].best;
  // The recurrence has three products with the state.
  const double operations = 6.0 * row.tokens * row.heads * kDim * kDim;
  const double floor = timers[kCeiling].best * (decode ? 1 : operations / burst_operations);
  std::printf("%-34s %-17s %9.1f us, %3.0f%% of ", words.c_str(),
              plan_forward(args, context).kernel, ours / static_cast<double>(inputs.state_count()),
              100 * floor / ours);
  if (decode) {
    std::printf("a sweep");
  } else {
    std::printf("%.0f GFLOP/s", operations / floor / 1e3);
  }
  for (const Timer& peer : std::span(timers).subspan(kFirstPeer)) {
    std::printf(" | %s %.1f us, %.2fx", peer.name.c_str(), peer.best, peer.best / ours);
  }
  std::printf("\n");
  std::fflush(stdout);
}

void run(std::span<char*> arguments) {
  std::vector<Peer> peers;
  Clock clock;
  double seconds = 1;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string_view argument = arguments[index];
    const bool has_value = index + 1 < arguments.size();
    if (argument == "--peer" && has_value) {
      peers.push_back(load_peer(arguments[++index]));
    } else if (argument == "--seconds" && has_value) {
      seconds = std::stod(arguments[++index]);
    } else if (argument == "--thread-time") {
      clock.id = CLOCK_THREAD_CPUTIME_ID;
    } else {
      measure(arguments[index], peers, clock, seconds);
    }
  }
}

}  // namespace
}  // namespace deltarule::bench

int main(int count, char** arguments) try {
  if (count < 2) {
    throw std::invalid_argument("expected a row");
  }
  deltarule::bench::run({arguments + 1, arguments + count});
  return EXIT_SUCCESS;
} catch (const std::invalid_argument& error) {
  std::fprintf(stderr, "%s\n%s%s", error.what(), deltarule::bench::kUsage,
               deltarule::bench::kRowWords);
  return EXIT_FAILURE;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
