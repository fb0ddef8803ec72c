#include "cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace deltarule::detail::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kKernelMode = 0x9FC0;  // MXCSR: FTZ, DAZ, round to nearest, no traps
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kKernelMode = uint64_t{1} << 24;  // FPCR: FZ, round to nearest, no traps
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kKernelMode = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t /*mode*/) {}
#endif

struct Task {
  void (*function)(void*, int32_t);
  void* data;
};

// A decaying state passes through the denormals, which some chips handle a hundred times slower.
void run_in_kernel_mode(void* task_data, int32_t worker) {
  const auto& task = *static_cast<const Task*>(task_data);
  const uint64_t callers_mode = float_mode();
  set_float_mode(kKernelMode);
  task.function(task.data, worker);
  set_float_mode(callers_mode);
}

#ifdef _OPENMP
// GNU OpenMP waits forever for its threads in the child of a process that has used them.
bool lost_threads_in_fork() {
  static std::atomic<bool> forked = false;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked;
}
#endif

}  // namespace

int32_t thread_count(const deltarule_context& context) {
  if (context.threads > 0) {
    // More cannot help, and OpenMP ends the process when it fails to start a thread.
    constexpr int32_t kMostThreads = 1024;
    return std::min(context.threads, kMostThreads);
  }
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

void run_workers(const deltarule_context& context, int32_t workers,
                 void (*task)(void* task_data, int32_t worker), void* task_data) {
  Task wrapped{task, task_data};
  if (workers > 1 && context.parallel_for != nullptr) {
    context.parallel_for(context.pool, workers, run_in_kernel_mode, &wrapped);
    return;
  }
#ifdef _OPENMP
  if (workers > 1 && !lost_threads_in_fork()) {
    // Always the whole team: OpenMP ends the spare threads of a smaller one, then starts new ones.
#pragma omp parallel for num_threads(thread_count(context)) schedule(static, 1)
    for (int32_t worker = 0; worker < workers; ++worker) {
      run_in_kernel_mode(&wrapped, worker);
    }
    return;
  }
#endif
  for (int32_t worker = 0; worker < workers; ++worker) {
    run_in_kernel_mode(&wrapped, worker);
  }
}

}  // namespace deltarule::detail::cpu
